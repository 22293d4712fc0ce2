"""How a model writes reasoning and tool calls, as data that the parser and the grammars both follow."""
