"""From tokens to text, reasoning and tool calls, one incremental stage for each."""
