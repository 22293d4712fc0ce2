module tokenloom

go 1.19
