"""A tool loop: the model calls a function, reads its result, and answers.

python examples/tool_loop.py "What is the weather in Oslo?"
"""

import argparse
import json
from typing import Any

import tokenloom

MAX_ROUNDS = 4
WEATHER = {"Cairo": "sun, 31 C", "Lima": "fog, 17 C", "Oslo": "snow, -4 C"}
TOOLS = [
    {
        "name": "get_weather",
        "description": "Gives the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": list(WEATHER)}},
            "required": ["city"],
            "additionalProperties": False,
        },
    }
]


def run_tool(call: tokenloom.ToolCall) -> str:
    """A call that the model chose freely may be wrong in any way. The model is told, and can try again."""
    try:
        city = call.arguments["city"]
        if call.name == "get_weather":
            return f"The weather in {city} is {WEATHER[city]}."
    except (ValueError, LookupError, TypeError):
        pass
    return f"Error: the only function is get_weather, and its city is one of {', '.join(WEATHER)}."


def answer(client: tokenloom.Client, question: str) -> str:
    chat: list[dict[str, Any]] = [{"role": "user", "content": question}]
    # A small model seldom thinks of calling a tool, so the first call is forced. Its arguments always fit.
    for tool_choice in ["get_weather", *["auto"] * (MAX_ROUNDS - 2), "none"]:
        [choice] = client.generate(
            chat, tools=TOOLS, tool_choice=tool_choice, temperature=0, max_tokens=80
        ).choices
        if choice.finish_reason is not tokenloom.FinishReason.TOOL_CALLS:
            break
        chat.append(choice.message)
        for call in choice.tool_calls:
            result = run_tool(call)
            print(f"{call.name}({call.arguments_json}) -> {json.dumps(result)}")
            chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return choice.text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answers a question about the weather, with a tool.")
    parser.add_argument("question")
    parser.add_argument("--address", default="127.0.0.1:50051")
    arguments = parser.parse_args()
    with tokenloom.Client(arguments.address) as client:
        print(answer(client, arguments.question))
