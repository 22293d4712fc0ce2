from tokenloom_cli.main import main

main()
