"""Synthetic problems on what word problems lack: decimals, fractions, ratios and algebra.

They are used in the training split only.
"""

from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from math import comb, factorial, gcd
from random import Random

from logitgate.gate.training.revise.worked_example import WorkedExample, normalize_number


def generate_problem(rng: Random) -> WorkedExample:
    generate = rng.choice(_GENERATORS)
    return generate(rng)


def _format_number(value: Decimal | int) -> str:
    return normalize_number(f"{Decimal(value):.4f}")


def _sample_connective(rng: Random) -> str:
    return rng.choice(["\n", "\n=> ", " => ", "\nSo ", ", so ", "\nTherefore, ", "\n∴ ", " --> "])


def _generate_equation(rng: Random) -> WorkedExample:
    a = rng.randint(2, 15)
    x = rng.randint(-12, 95)
    b = rng.randint(2, 99)
    v = rng.choice("xynkt")
    problem = f"{a}{v} + {b} = {a * x + b}"
    working = f"{problem}{_sample_connective(rng)}{a}{v} = {a * x}"
    working += f"{_sample_connective(rng)}{v} = {x}"
    if rng.random() < 0.3:
        working += f"\nCheck: {a}*{x} + {b} = {a * x + b}, as required."
    return WorkedExample(f"If {problem}, what is {v}?", working, str(x))


def _generate_price(rng: Random) -> WorkedExample:
    count = rng.randint(2, 24)
    unit_price = Decimal(rng.randint(5, 400)) / 20
    currency = rng.choice("$$£€")
    item = rng.choice(["pen", "ticket", "melon", "bolt", "notebook"])
    return WorkedExample(
        f"One {item} costs {currency}{unit_price:.2f}. What do {count} cost?",
        f"{count} x {unit_price:.2f} = {currency}{count * unit_price:.2f}"
        + rng.choice(["", ".", f" for all {count}."]),
        _format_number(count * unit_price),
    )


def _generate_percent(rng: Random) -> WorkedExample:
    cost = rng.randint(2, 60) * 40
    rate = Decimal(rng.randint(2, 120)) / 2
    gain = _format_number(cost * rate / 100)
    price = _format_number(cost + Decimal(gain))
    answer = _format_number(rate)
    return WorkedExample(
        f"Bought for {cost} and sold for {price}. Find the gain percent.",
        f"Gain = {gain}{_sample_connective(rng)}gain % = {gain}/{cost} * 100 = {answer}%",
        answer,
    )


def _generate_interest(rng: Random) -> WorkedExample:
    p = rng.randint(2, 400) * 250
    r = rng.randint(2, 15)
    t = rng.randint(2, 9)
    currency = rng.choice(["Rs. ", "Rs.", "$"])
    total = Decimal(p * r * t) / 100
    answer = _format_number(total)
    gap = rng.choice([" ", "\n"])
    return WorkedExample(
        f"Find the simple interest on {currency}{p:,} at {r}% for {t} years.",
        f"Interest = ({p} * {r} * {t})/100{gap}= {currency}{answer}",
        answer,
    )


def _generate_speed(rng: Random) -> WorkedExample:
    speed = Decimal(rng.randint(8, 400)) / 4
    hours = rng.randint(2, 9)
    unit, speed_unit = rng.choice([("km", "km/hr"), ("miles", "mph"), ("km", "kmph")])
    distance = _format_number(speed * hours)
    answer = _format_number(speed)
    return WorkedExample(
        f"A train covers {distance} {unit} in {hours} hours. What is its speed?",
        f"Speed = distance/time = {distance}/{hours} = {answer} {speed_unit}.",
        answer,
    )


def _generate_probability(rng: Random) -> WorkedExample:
    red = rng.randint(2, 9)
    blue = rng.randint(2, 9)
    favorable = comb(red, 2)
    total = comb(red + blue, 2)
    p = Fraction(favorable, total)
    working = f"{red}C2 = {favorable} of {red + blue}C2 = {total} ways"
    working += f"{_sample_connective(rng)}P = {favorable}/{total}"
    if p.denominator != total:
        working += f" = {p}"
    return WorkedExample(
        f"Two balls are drawn from {red} red and {blue} blue. "
        "What is the chance that both are red?",
        working,
        str(p),
    )


def _generate_ratio(rng: Random) -> WorkedExample:
    factor = rng.randint(2, 12)
    a, b = (n * factor for n in rng.sample(range(1, 14), 2))
    k = gcd(a, b)
    return WorkedExample(
        f"A invests {a} and B invests {b}. In what ratio do they share the profit?",
        f"Divide both by {k}.\nA:B = {a}:{b} = {a // k}:{b // k}",
        f"{a // k}:{b // k}",
    )


def _generate_average(rng: Random) -> WorkedExample:
    values = [rng.randint(2, 99) for _ in range(rng.choice([2, 4, 5]))]
    mean = _format_number(Decimal(sum(values)) / len(values))
    last = rng.choice(
        [f"Average = {sum(values)}/{len(values)} = {mean}", f"{mean} is the average."]
    )
    return WorkedExample(
        f"What is the average of {', '.join(map(str, values))}?",
        f"The sum is {sum(values)} and there are {len(values)} numbers.\n{last}",
        mean,
    )


def _generate_multiple(rng: Random) -> WorkedExample:
    k = rng.randint(3, 19)
    q = rng.randint(3, 60)
    return WorkedExample(
        f"What is the least multiple of {k} above {k * q - rng.randint(1, k - 1)}?",
        f"{k * (q - 1)} is too small. Only {k * q} works, since it is {k} times {q}.",
        str(k * q),
    )


def _generate_rounding(rng: Random) -> WorkedExample:
    seats = rng.choice([4, 5, 8, 10, 20])
    quotient = rng.randint(2, 30)
    people = seats * quotient + rng.randint(1, seats - 1)
    exact = _format_number(Decimal(people) / seats)
    return WorkedExample(
        f"How many vans of {seats} seats do {people} people need?",
        f"{people}/{seats} = {exact}, which rounds up to {quotient + 1} vans.",
        str(quotient + 1),
    )


def _generate_formula(rng: Random) -> WorkedExample:
    n = rng.randint(4, 9)
    k = rng.randint(2, 4)
    question, formula, value = rng.choice(
        [
            (f"In how many orders can {n} runners finish?", f"{n}!", factorial(n)),
            (f"How many ways are there to pick {k} of {n}?", f"C({n}, {k})", comb(n, k)),
            (f"How many codes of {k} places use {n} signs?", f"{n}^{k}", n**k),
            (f"A square has area {(n * k) ** 2}. Find its side.", f"sqrt({(n * k) ** 2})", n * k),
            (f"Add up 1 to {n * k}.", f"{n * k}({n * k} + 1)/2", comb(n * k + 1, 2)),
        ]
    )
    prefix = rng.choice(["", "This is ", "We need ", "By the usual formula, it is ", "Required = "])
    return WorkedExample(question, f"{prefix}{formula} = {value}", str(value))


def _generate_inverse(rng: Random) -> WorkedExample:
    """Generate a problem whose working ends on a number from the question, not on the answer."""
    n, k = rng.sample(range(3, 40), 2)
    question, working = rng.choice(
        [
            (f"Which number squared is {n * n}?", f"{n} x {n} = {n * n}"),
            (f"Find the root of {n * n}.", f"Since {n}^2 = {n * n}, we have it."),
            (f"How many times does {k} go into {n * k}?", f"{k} * {n} = {n * k}"),
            (f"What must be added to {k} to make {n + k}?", f"{k} + {n} = {n + k}"),
        ]
    )
    return WorkedExample(question, working, str(n))


def _generate_shares(rng: Random) -> WorkedExample:
    """Generate a problem whose working has two results, either of which may be the answer."""
    (a, b) = rng.sample(range(1, 10), 2)
    part = rng.randint(2, 60) * rng.choice([1, 10, 50])
    names = rng.choice([("A", "B"), ("P", "Q"), ("Ravi", "Kim"), ("the son", "the aunt")])
    shares = dict(zip(names, (a * part, b * part), strict=True))
    recipient = rng.choice(names)
    total = (a + b) * part
    statement = rng.choice([" and ", "\n", ", "]).join(
        f"{name} gets {n}" for name, n in shares.items()
    )
    working = f"{a}x + {b}x = {total}{_sample_connective(rng)}x = {part}"
    working += f"{_sample_connective(rng)}{statement}"
    return WorkedExample(
        f"{total} is split {a}:{b} between {' and '.join(names)}. What does {recipient} get?",
        working,
        str(shares[recipient]),
    )


def _generate_work_rate(rng: Random) -> WorkedExample:
    """Generate a problem whose people are named A, B or C, like option letters."""
    a, b = rng.sample([4, 6, 10, 12, 15, 20, 24, 30, 60], 2)
    days = Fraction(a * b, a + b)
    (first_name, second_name) = rng.sample("ABC", 2)
    return WorkedExample(
        f"{first_name} does a job in {a} days and {second_name} in {b}. "
        "How many days do they take together?",
        f"({first_name} + {second_name})'s 1 day's work = 1/{a} + 1/{b} = {1 / days}"
        f"{_sample_connective(rng)}{first_name} and {second_name} need {days} days.",
        str(days),
    )


def _generate_weekday(rng: Random) -> WorkedExample:
    days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
    today = rng.randrange(7)
    gap = rng.randint(8, 200)
    answer = days[(today + gap) % 7]
    return WorkedExample(
        f"Today is {days[today]}. Which day is it in {gap} days?",
        f"{gap} leaves {gap % 7} when divided by 7{_sample_connective(rng)}it will be {answer}.",
        answer,
        tuple(day for day in days if day != answer),
    )


def _generate_expression(rng: Random) -> WorkedExample:
    a = rng.randint(2, 9)
    b = rng.randint(2, 9)
    c = rng.randint(2, 9)
    v = rng.choice("xmp")
    terms = [(a + c, a * b), (a + c, b), (a * c + 1, a * b + 1), (a, a * b + c), (a + c + 1, a * b)]
    answer, *distractors = dict.fromkeys(f"{k}{v} + {n}" for k, n in terms)
    problem = f"{a}({v} + {b}) + {c}{v}"
    working = f"{problem} = {a}{v} + {a * b} + {c}{v} = {answer}"
    return WorkedExample(f"Simplify {problem}.", working, answer, tuple(distractors))


_GENERATORS: list[Callable[[Random], WorkedExample]] = [
    _generate_equation,
    _generate_equation,
    _generate_price,
    _generate_percent,
    _generate_interest,
    _generate_speed,
    _generate_probability,
    _generate_ratio,
    _generate_average,
    _generate_multiple,
    _generate_rounding,
    _generate_weekday,
    _generate_expression,
    _generate_formula,
    _generate_formula,
    _generate_shares,
    _generate_shares,
    _generate_work_rate,
    _generate_inverse,
    _generate_inverse,
]
"""A generator that is listed twice is sampled twice as often."""
