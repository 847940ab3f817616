"""The judges. A new one is a module with a `build_judges`, and its name in `JUDGES`."""

from logitgate.server.policy.judges import condition, guard, pattern, rule, screen, tool

JUDGES = (condition, rule, pattern, screen, guard, tool)
