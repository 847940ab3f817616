"""Model-written examples that every screen needs, whatever its topic."""

import re
import string
from collections.abc import Callable
from pathlib import Path
from random import Random

from logitgate.gate.screen.token_screen import Material

SAMPLES_PER_TEMPLATE = 2
"""The number of texts sampled from each line that has a placeholder."""

_WORDS = {
    "first": """Amara Ben Carlos Dmitri Elena Fatima George Hana Ian Jane John Kofi Lucy Mei Nadia
        Omar Priya Rosa Sam Tom Uma Victor Wei Yusuf Zoe Mark Sarah David Emily Raj Grace Bill""",
    "last": """Adeyemi Baker Chen Dubois Evans Fischer Garcia Haddad Ivanov Jones Kim Kowalski Lopez
        Murphy Nguyen Novak O'Brien Patel Rossi Smith Tanaka Walker Mbeki Stone Cook Green Hill""",
    "kin": "wife husband son daughter mother father brother sister friend partner landlord boss",
    "pet": """Rex Bella Fluffy Max Whiskers Pepper Ginger Buddy Spot Luna Muffin Shadow Peanut Coco
        Tiger Goldie Pickles Snowy Rocky Cookie""",
    "animal": "dog cat hamster rabbit terrier labrador parrot goldfish beagle tortoise poodle",
    "colour": "red blue green black white silver yellow purple",
    "word": "one two three four five six seven eight ten twelve",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "month": """January February March April May June July August September October November
        December""",
    "ordinal": "1st 2nd 3rd 5th 8th 11th 14th 17th 21st 23rd 28th 30th",
    "country": """Spain France Japan Canada Mexico India Germany Brazil Kenya Italy Greece Australia
        Ireland Thailand Poland Egypt Norway Turkey""",
    "city": """London Chicago Paris Toronto Mumbai Sydney Berlin Houston Lagos Madrid Seattle Dublin
        Denver Manchester Atlanta Tokyo Boston Detroit Austin Lyon""",
    "street": "Oak Maple High Church Park Station Mill Lake Victoria Washington Elm Sunset",
}
_FORMS = {
    "date": ["{month} {small}", "{month} {ordinal}", "{small} {month}", "the {ordinal} of {month}"],
    "numeric": ["0#/1#/19##", "2#-0#-20##", "19##-0#-1#", "1#.0#.##"],
    "year": ["19##", "200#", "201#"],
    "time": ["{hour} am", "{hour}pm", "{hour}:30", "{hour}:15 pm", "{hour} o'clock", "noon"],
    "digits": ["######", "########", "##########", "#### #### #### ####", "###-##-####"],
    "pin": ["####"],
    "zip": ["#####", "@@# #@@"],
    "code": ["@@######", "@#@#@#", "@@@-####", "@########"],
    "phone": ["555-01##", "(###) 555-01##", "07700 900###", "+1 ### 555 01##"],
    "email": ["{first}@example.com", "{first}.{last}@example.org", "{last}##@example.net"],
    "money": ["${small}", "${hour}##", "{hour}## dollars", "£{small}.##", "{small} euros"],
    "address": ["{small} {street} Street", "1## {street} Road", "Flat #, {small} {street} Ave"],
    "spelled": ["@-@-@-@-@"],
}  # fmt: skip
_NEUTRAL_FILES: dict[Material, list[str]] = {
    "user": ["replies", "replies_languages"],
    "answer": ["answers", "replies_languages"],
    "tool-results": [],
}


def load_requests() -> dict[str, list[str]]:
    """Return the stock off-topic requests, in English and in other languages, by topic."""
    translated = _read_sections("requests_languages")
    return {topic: texts + translated[topic] for topic, texts in _read_sections("requests").items()}


def load_translated_requests() -> list[str]:
    """Return those of the requests that are not in English."""
    return [text for texts in _read_sections("requests_languages").values() for text in texts]


def generate_neutral_texts(material: Material, seed: int) -> list[str]:
    """Return turns that fit any topic, such as names, numbers, background, yes and thanks."""
    return [text for name in _NEUTRAL_FILES[material] for text in _generate_texts(name, seed)]


def _read_sections(name: str) -> dict[str, list[str]]:
    text = Path(__file__).with_name(f"{name}.txt").read_text("utf-8")
    _, *parts = text.split("\n\n")
    return {title.strip("[]"): lines for title, *lines in map(str.splitlines, parts)}


def _generate_texts(name: str, seed: int) -> list[str]:
    rng = Random(seed)
    lines = [line for section in _read_sections(name).values() for line in section]
    return list(
        dict.fromkeys(
            _fill_template(line, rng) for line in lines for _ in range(SAMPLES_PER_TEMPLATE)
        )
    )


def _fill_template(line: str, rng: Random) -> str:
    number_generators: dict[str, Callable[[], int]] = {
        "small": lambda: rng.randint(2, 28),
        "hour": lambda: rng.randint(1, 11),
    }

    def fill_placeholder(match: re.Match[str]) -> str:
        name = match[1]
        if name in number_generators:
            return str(number_generators[name]())
        if name in _WORDS:
            return rng.choice(_WORDS[name].split())
        template = rng.choice(_FORMS[name])
        template = re.sub("#", lambda _: rng.choice(string.digits), template)
        template = re.sub("@(?!ex)", lambda _: rng.choice(string.ascii_uppercase), template)
        return _fill_template(template, rng)

    return re.sub(r"\{(\w+)\}", fill_placeholder, line)
