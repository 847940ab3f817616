"""Builds the hosts' policies without a model, to validate or test them."""

from logitgate.gate.answer.equality import ConditionGate
from logitgate.gate.screen.loading import Screen
from logitgate.gate.screen.passage.head import PassageScreen
from logitgate.server.config import AnswerConfig, Config, ScreenConfig
from logitgate.server.errors import ConfigError
from logitgate.server.policy.judges.judge import JudgeResources, Score
from logitgate.server.policy.policy import Policy
from logitgate.server.policy.rules import Rule


def build_offline_policies(config: Config, *, reads_keys: bool = True) -> dict[str, Policy]:
    """Return each host's policy, with its served hash but with screens that cannot score."""

    def create_scorer(screen: Screen, entry: ScreenConfig) -> "_OfflineScorer":
        runs_on = entry.runs_on if isinstance(screen, PassageScreen) else None
        if runs_on and not isinstance(config.hosts.get(runs_on), AnswerConfig):
            raise ConfigError(f"runs_on names {runs_on}, which is no answer host.")
        return _OfflineScorer()

    compile_approver_rules(config)
    policies = {}
    for name, host in config.hosts.items():
        if isinstance(host, AnswerConfig) and not reads_keys:
            no_files = {"key_file": None, "ca_file": None}
            guards = [guard.model_copy(update=no_files) for guard in host.guards]
            host = host.model_copy(update={"guards": guards})
        gate = ConditionGate.load(host.gate) if isinstance(host, AnswerConfig) else None
        policies[name] = Policy.from_config(name, host, JudgeResources(gate, create_scorer))
    return policies


def compile_approver_rules(config: Config) -> dict[str, Rule]:
    """Return the `approver` rule of each issuer that has one, by `iss`."""
    rules = {}
    for index, issuer in enumerate(config.issuers):
        if issuer.approver is not None:
            try:
                rules[issuer.issuer] = Rule(issuer.approver, ["claims"])
            except ConfigError as error:
                raise ConfigError(f"issuers[{index}].approver: {error}") from error
    return rules


class _OfflineScorer:
    async def score_turns(self, *_: object) -> list[Score]:
        raise ConfigError("This policy was only checked, and is not served.")

    score_sentences = score_turns
