"""The HTTP door: reads a request, has `openai` translate it for the core, and writes the answer."""
