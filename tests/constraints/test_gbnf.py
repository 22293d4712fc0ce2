"""GBNF means what it does in llama.cpp, which has no lexer."""

import itertools
import random

import pytest

from tests.support import text_models as tm
from tokenloom_common import grammar_trial
from tokenloom_frontend.text.grammars.gbnf import lark_from_gbnf
from tokenloom_frontend.text.grammars.lark import packed

# The last two share their first byte.
LETTERS, LONGEST = "aéè", 5
WORDS = ["".join(each) for size in range(LONGEST + 1) for each in itertools.product(LETTERS, repeat=size)]
COUNTS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{0}": (0, 0), "{1,2}": (1, 2)}
RULES = ("root", "x", "y")


def joined(first, second):
    return {a + b for a in first for b in second if len(a) + len(b) <= LONGEST}


def random_part(chance, depth):
    """Its source, and a function from the rules' languages to its own."""
    kind = chance.choice(["text", "class", "rule"] + ["sequence", "sequence", "choice", "repeat"] * depth)
    if kind == "text":
        word = chance.choice(WORDS[:20])
        return f'"{word}"', lambda _: {word}
    if kind == "class":
        source, letters = chance.choice([("[aé]", "aé"), ("[^a]", "éè"), (".", LETTERS), ("[è-é]", "éè")])
        return source, lambda _: set(letters)
    if kind == "rule":
        name = chance.choice(RULES)
        return name, lambda languages: languages[name]
    (source, first), (other, second) = random_part(chance, depth - 1), random_part(chance, depth - 1)
    if kind == "sequence":
        return f"{source} {other}", lambda languages: joined(first(languages), second(languages))
    if kind == "choice":
        return f"({source} | {other})", lambda languages: first(languages) | second(languages)
    least, most = COUNTS[sign := chance.choice(list(COUNTS))]

    def repeated(languages):
        powers = itertools.accumulate([first(languages)] * most, joined, initial={""})
        return set().union(*list(powers)[least:])

    return f"({source}){sign}", repeated


def language_of(parts):
    """By brute force: every rule's words, until no rule has more."""
    languages, before = dict.fromkeys(RULES, frozenset()), None
    while languages != before:
        before, languages = languages, {name: words(languages) for name, (_, words) in parts.items()}
    return languages["root"]


def accepted(matcher, word=""):
    found = {word} if matcher.is_accepting() else set()
    for letter in LETTERS if len(word) < LONGEST else ():
        ids = list(letter.encode())
        if not matcher.is_stopped() and matcher.validate_tokens(ids) == len(ids):
            further = matcher.deep_copy()
            further.consume_tokens(ids)
            found |= accepted(further, word + letter)
    return found


def test_random_grammars_have_the_language_that_brute_force_finds():
    chance, tokenizer = random.Random(0), grammar_trial.new_tokenizer([bytes([byte]) for byte in range(256)])
    recursive = 0
    for _ in range(150):
        parts = {name: random_part(chance, 3) for name in RULES}
        source = "\n".join(f"{name} ::= {part[0]}" for name, part in parts.items())
        if expected := language_of(parts):
            lark = lark_from_gbnf(source, {})
            recursive += "rule_" in lark
            assert accepted(grammar_trial.start_matcher(tokenizer, packed(lark))) == expected, source
    assert recursive > 30


@pytest.mark.parametrize(
    ("gbnf", "inside", "outside"),
    [
        ('root ::= s "."\ns ::= [a-z .]+', ["ab.", "a.b."], ["ab", "."]),
        ('root ::= s "." | "(" root ")"\ns ::= [a-z .]+', ["(a.b.)"], ["(ab)"]),
        ('root ::= . . "a"{0}', ["\n😀"], ["a", "aaa"]),
        ("root ::= [+--] [a-]", ["+a", ",-", "--"], [".a", "+b"]),
        (r'root ::= "\[a\]\x41"', ["[a]A"], ["a"]),
        ('root ::= (\n "a" # or\n | "b"\n) |\n "c" [] |', ["a", "b", "c", ""], ["ab"]),
        ('root ::= "a"\nroot ::= "b"{ 1 , }', ["bb"], ["a"]),
        ("root ::= <|im_start|> !<[0-1]>", ["<|im_start|>a"], ["a", "<|im_start|><|im_start|>"]),
    ],
)
def test_each_part_means_what_it_does_in_llama_cpp(text, constrain, gbnf, inside, outside):
    start = constrain(gbnf=gbnf)
    assert [each for each in inside + outside if tm.can_write(text, start, each)] == inside


def test_the_strings_of_a_recursive_grammar_stay_whole_terminals():
    """Matched a character at a time, a mask over a real vocabulary would pass llguidance's limits."""
    source = r"""
        root ::= string | "[" ws (root ("," ws root)*)? "]" ws
        string ::= "\"" ([^"\\] | "\\" ["\\n])* "\"" ws
        ws ::= ([ \n] ws)?
    """
    rules = [line for line in lark_from_gbnf(source, {}).splitlines() if line.startswith("rule_")]
    assert rules and not any("/" in rule for rule in rules)


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ("root ::= a", "no rule 'a'"),
        ('a ::= "a"', "no rule 'root'"),
        ('root ::= "a"\n  | "b"', "line 2"),
        (r'root ::= "\q"', "known escape"),
        ('root ::= "a"{2,1}', "no lower"),
        ("root ::= <nothing>", "no special or added token"),
        ("root ::= " + "(" * 5000, "too deeply"),
    ],
    ids=range(7),
)
def test_broken_gbnf_is_refused_with_its_cause(text, gbnf, cause):
    assert cause in tm.refusal("BAD_CONSTRAINT", tm.prepare, text, constraint={"gbnf": gbnf})
