"""Single mutations of a JSON value, for tamper-detection tests."""


def generate_mutations(value):
    """Yield each copy of `value` with one member changed, added, removed or duplicated."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield {key: other for key, other in value.items() if key != name}
            yield from (value | {name: edited} for edited in generate_mutations(member))
        yield from (value | {name: []} for name in ("choices", "more") if name not in value)
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield value[:index] + value[index + 1 :]
            yield from (
                [*value[:index], edited, *value[index + 1 :]]
                for edited in generate_mutations(member)
            )
        yield [*value, value[-1] if value else "forged"]
    elif value is None:
        yield "forged"
    else:
        yield None
        yield (
            not value if isinstance(value, bool) else value + ("!" if isinstance(value, str) else 1)
        )
