"""An agent that stops for a tool and goes on with the same KV, so nothing before the call is run again.

Usage: python examples/agent.py HOST:PORT [QUESTION]
"""

import math
import re
import sys

import tokenloom

EXAMPLES = """\
Question: What is 12 times 7?
Call: multiply(12, 7)
Result: 84
Answer: 12 times 7 is 84.

Question: What is 250 times 31?
Call: multiply(250, 31)
Result: 7750
Answer: 250 times 31 is 7750.

"""


def run_tool(call: str) -> str:
    found = re.fullmatch(r"multiply\((\d+), *(\d+)\)", call)
    return str(math.prod(map(int, found.groups()))) if found else "no such tool"


def read_line(client: tokenloom.Client, context: tokenloom.Context) -> str:
    tokens, text = [], ""
    while "\n" not in text and len(tokens) < 40:
        tokens.append(context.step(temperature=0).token_id)
        text = client.detokenize(tokens)
    return text.strip()


def answer(client: tokenloom.Client, context: tokenloom.Context, question: str) -> tuple[str, str, str]:
    """The call that the model made, its result, and the answer."""
    # The tokenizer may open every text with a start token, which belongs only at the start.
    opening = len(client.tokenize("\n")) - 1
    context.fill(client.tokenize(f"{EXAMPLES}Question: {question}\nCall:"))
    call = read_line(client, context)
    # The tool may take as long as the session's idle timeout.
    result = run_tool(call)
    context.fill(client.tokenize(f"Result: {result}\nAnswer:")[opening:])
    return call, result, read_line(client, context)


if __name__ == "__main__":
    with tokenloom.Client(sys.argv[1]) as client, client.session() as session, session.context() as context:
        question = sys.argv[2] if len(sys.argv) > 2 else "What is 347 times 29?"
        print("call: {}\nresult: {}\nanswer: {}".format(*answer(client, context, question)))
        print(f"{len(context)} tokens in the context")
