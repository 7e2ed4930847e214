"""Varied prompts from which a model generates its own calibration data."""

import json
import random

from quant_pipeline.data.chats import TRACE, Chat, Message

SUBJECTS = (
    "volcanoes", "the Roman Empire", "jazz", "vaccines", "inflation", "chess", "black holes",
    "bread baking", "coral reefs", "the printing press", "marathon training", "solar power",
    "contract law", "bird migration", "neural networks", "the Silk Road", "sleep", "railways",
    "medieval castles", "elections", "photosynthesis", "film editing", "antibiotics", "football",
    "glaciers", "stock markets", "ancient Egypt", "public transport", "opera", "beekeeping",
    "the Second World War", "cryptography", "hurricanes", "video games", "ethics", "tea",
)  # fmt: skip
TASKS = (
    "merges two sorted lists", "parses a date", "counts the words in a file", "finds primes",
    "retries a failed request", "reverses a linked list", "validates an email address",
    "multiplies two matrices", "caches recent results", "walks a directory tree",
)  # fmt: skip
PROGRAMMING_LANGUAGES = ("Python", "JavaScript", "C++", "Rust", "Java", "Go")
LANGUAGES = ("French", "German", "Spanish", "Chinese", "Russian", "Japanese")

# These are sent to the model through its chat template.
REQUESTS = (
    "Explain {subject} to a curious beginner.",
    "Write a {code} function that {task}, and explain how it works.",
    "Write a short story that involves {subject} and {other}.",
    "A shop sells {a} boxes a day at ${b} each. What does it take in {c} days? Show each step.",
    "Compare {subject} with {other}, in a table and then in prose.",
    "Answer in {language}: why do people care about {subject}?",
    "Draft an email that proposes a project on {subject}, with a budget of ${a},000.",
    "Give {c} facts about {subject} as a JSON array of objects.",
)
# The model continues these as plain text.
OPENINGS = (
    "{Subject}: an encyclopedia entry\n\nThe history of {subject}",
    "// {code}: a function that {task}\n",
    "NEWS, {c} March {year}. A new report on {subject}",
    "Chapter {c}\n\nShe had never thought much about {subject} until",
    "Abstract. We study {subject} and its relation to {other}.",
    "Problem {a}. Solve {c}x + {b} = {a} for x.\n\nSolution.",
    "Forum: {subject}\n\nI have been wondering about this for {c} years, and",
    "Biography\n\nBorn in {year}, the writer best known for books on {subject}",
)
PROMPTS = REQUESTS + OPENINGS
# For each tool: what it does, its one parameter, a value for that, and a request that needs it.
TOOLS = {
    "search_library": ("Find books on a topic.", "topic", "{subject}", "Find me a book on {}."),
    "calculate": ("Evaluate arithmetic.", "expression", "{a} * {b} + {c}", "What exactly is {}?"),
    "list_events": ("List a year's events.", "year", "{year}", "What happened in {}? Look it up."),
    "search_code": ("Search the repository.", "query", "{task}", "Where is the code that {}?"),
}


def write_tool_chat(rng: random.Random, is_answered: bool = False) -> Chat:
    """Write a request that needs a tool. With `is_answered`, its call and the result follow."""
    name, (description, parameter, value, request) = rng.choice([*TOOLS.items()])
    value = write_prompt(value, rng)
    properties = {parameter: {"type": "string", "description": f"The {parameter}."}}
    schema = {"type": "object", "properties": properties, "required": [parameter]}
    function = {"name": name, "description": description, "parameters": schema}
    messages: list[Message] = [{"role": "user", "content": request.format(value)}]
    if is_answered:
        # Mistral's templates need an id of nine characters.
        call_id, called = f"call{rng.randrange(10**4, 10**5)}", {parameter: value}
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": called}}
        trace = f"The user asks about {value}, so I should call {name}."
        result = json.dumps(called | {"status": rng.choice(("busy, try again", "nothing found"))})
        messages += [
            {"role": "assistant", "content": "", TRACE: trace, "tool_calls": [call]},
            {"role": "tool", "name": name, "tool_call_id": call_id, "content": result},
        ]
    return Chat(messages, [{"type": "function", "function": function}])


def write_prompt(template: str, rng: random.Random) -> str:
    subject, other = rng.sample(SUBJECTS, 2)
    return template.format(
        subject=subject,
        Subject=subject[0].upper() + subject[1:],
        other=other,
        task=rng.choice(TASKS),
        code=rng.choice(PROGRAMMING_LANGUAGES),
        language=rng.choice(LANGUAGES),
        a=rng.randint(20, 99),
        b=rng.randint(2, 19),
        c=rng.randint(3, 12),
        year=rng.randint(1850, 2020),
    )
