"""Requests and responses, defined once for server and client."""

import base64
import ipaddress
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from logitgate.gate.answer.equality import MAX_TEMPERATURE as MAX_TEMPERATURE
from logitgate.gate.protocol.receipts import Action, AnswerReceipt, AnyReceipt, ReviseReceipt
from logitgate.gate.revise.executor import EditErrorCode
from logitgate.gate.screen.passage.frame import FrameConfig
from logitgate.gate.screen.token_screen import Material

DEFAULT_URL = "http://127.0.0.1:8000"
CHAT_PATH, COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"
RESPONSES_PATH, MESSAGES_PATH = "/v1/responses", "/v1/messages"
COUNT_PATH = f"{MESSAGES_PATH}/count_tokens"
TOKENIZE_PATH, DETOKENIZE_PATH = "/tokenize", "/detokenize"
MAX_STATES = 256
MAX_TOKEN_STATES_BYTES, MAX_TOKEN_STATES_TOKENS = 2**18, 2**16
"""The limits on all the texts of one `TokenStatesRequest` together."""
MAX_SUBJECT_LENGTH = 512
_TIME_CURSOR = r"[0-9]{1,18}\.[0-9]{1,18}"
_CHAIN_CURSOR = r"0(_[0-9a-f]{1,64}\.[0-9]{1,18})*"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def infer_route(body: Mapping[str, Any]) -> str:
    """Return the route whose bodies have these fields. A Messages body gives the chat route."""
    routes = {"messages": CHAT_PATH, "prompt": COMPLETIONS_PATH, "input": RESPONSES_PATH}
    routes["draft"] = ReviseRequest.path
    return next((path for name, path in routes.items() if name in body), GenerateRequest.path)


def _require_nonblank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


Text = Annotated[str, AfterValidator(_require_nonblank)]
Temperature = Annotated[float, Field(ge=0, le=MAX_TEMPERATURE)]
Probability = Annotated[float, Field(ge=0, le=1)]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
FinishReason = Literal["stop", "length", "gate"]
ConditionMode = Literal["optional", "required", "signed"]
LoggedDecision = Literal["allow", "deny", "withheld", "ungated", "keep", "replace", "refused"]
Label = Literal["allow", "deny"]
Mode = Literal["enforce", "shadow"]
RetainedKind = Literal["text", "denied_call", "allowed_call"]
HostKindName = Literal["answer", "revise"]
Timestamp = Annotated[datetime, AfterValidator(lambda t: t if t.tzinfo else t.replace(tzinfo=UTC))]


class StrictModel(BaseModel):
    """A request body that rejects unknown fields and does not coerce types."""

    model_config = ConfigDict(extra="forbid", strict=True)


class HostRequest(StrictModel):
    """A request to one host."""

    path: ClassVar[str]
    model: str | None = Field(None, description="A host's name or model. Default: the first host.")


class GenerateRequest(HostRequest):
    """The body of `POST /generate`."""

    path = "/generate"
    question: Text
    condition: str | None = None
    max_tokens: TokenCount | None = None
    temperature: Temperature = 0.0
    top_p: Probability = 1.0
    stream: bool = False
    intervention: Literal["reverse", "sham"] | None = None


class Token(BaseModel):
    id: int
    text: str
    logit: float


class Delta(BaseModel):
    """One `token` event of a `/generate` stream."""

    text: str
    tokens: list[Token]


class GenerateResponse(BaseModel):
    """The response of `POST /generate`."""

    id: str
    model: str
    text: str
    tokens: list[Token]
    finish_reason: FinishReason
    receipt: AnswerReceipt


class ReviseRequest(HostRequest):
    """The body of `POST /revise`."""

    path = "/revise"
    source: Text
    draft: Text
    threshold: float | None = Field(None, ge=0, description="Overrides the host's threshold.")
    suggest: bool = Field(True, description="Whether to write an edit below the threshold too.")
    intervention: Literal["keep", "replace"] | None = None
    include_state: bool = Field(False, description="Auditors only: return the state the gate read.")


class Edit(BaseModel):
    old: str
    new: str
    start: int = Field(description="Offset of `old` in the draft, in Unicode code points.")


class Suggestion(BaseModel):
    """An edit whose margin is above 0 but not above the threshold, so it is not applied."""

    text: str
    edit: Edit


class EditFailure(BaseModel):
    code: EditErrorCode
    message: str


class ReviseResponse(BaseModel):
    """The response of `POST /revise`."""

    id: str
    model: str
    action: Action
    status: Literal["kept", "edited", "edit_failed"]
    text: str | None
    edit: Edit | None = None
    error: EditFailure | None = None
    suggestion: Suggestion | None = None
    receipt: ReviseReceipt
    state: list[float] | None = None


class StatesRequest(HostRequest):
    path = "/states"
    texts: list[Text] = Field(min_length=1, max_length=MAX_STATES)
    frame: FrameConfig = Field(
        FrameConfig(), strict=False, description="The words around each text."
    )


class StatesResponse(BaseModel):
    binding: dict[str, str] = Field(description="What a screen trained on these is bound to.")
    states: list[str] = Field(description="Each is little-endian float32, in base64.")

    @property
    def array(self) -> NDArray[np.float32]:
        return np.stack([np.frombuffer(base64.b64decode(state), "<f4") for state in self.states])


class TokenStatesRequest(StrictModel):
    """The body of `POST /token-states`."""

    texts: list[list[str]] = Field(
        min_length=1,
        max_length=MAX_STATES,
        description="Each text is a list of parts, which are tokenized apart and read together.",
    )


class TokenStatesResponse(BaseModel):
    """The reader's state for every token of each text."""

    binding: dict[str, str] = Field(description="What a screen trained on these is bound to.")
    token_counts: list[list[int]] = Field(description="The number of tokens in each part.")
    states: list[str] = Field(
        description="Each is little-endian float16 of shape [tokens, width], in base64."
    )
    width: int

    @property
    def arrays(self) -> list[NDArray[np.float16]]:
        buffers = map(base64.b64decode, self.states)
        return [np.frombuffer(buffer, "<f2").reshape(-1, self.width) for buffer in buffers]


class Revocation(StrictModel):
    grant_id: str = Field(min_length=1, max_length=256)


def _split_commas(values: str | list[str]) -> list[str]:
    joined = values if isinstance(values, str) else ",".join(values)
    return list(dict.fromkeys(word.strip() for word in joined.split(",") if word))


class ReceiptQuery(BaseModel):
    """The query parameters of `GET /receipts`."""

    model_config = ConfigDict(extra="forbid")

    decision: Annotated[list[LoggedDecision], BeforeValidator(_split_commas)] = Field(
        [], description="Any of these. Repeat it, or join them with commas."
    )
    caller: str | None = None
    subject: str | None = None
    host: str | None = None
    trace_id: str | None = None
    judge: str | None = Field(
        None, max_length=256, description="A kind of judge, or a judge's name, that did not allow."
    )
    shadow: Literal["allow", "deny"] | None = Field(None, description="A shadow verdict.")
    tool: str | None = Field(
        None, max_length=256, description="A name in `tools` that judged a call, allowed or not."
    )
    refused: bool = Field(
        False, description="Only requests of which something was refused, denied or withheld."
    )
    since: Timestamp | None = Field(None, description="ISO 8601 or Unix time. Inclusive.")
    until: Timestamp | None = Field(None, description="Exclusive.")
    limit: int = Field(100, ge=1, le=1000)
    after: str | None = Field(None, description="The previous page's `next`.")
    order: Literal["oldest", "newest", "logged"] = Field(
        "oldest", description="`logged` follows the log from its current end, in commit order."
    )

    @model_validator(mode="after")
    def _check_cursor(self) -> Self:
        pattern = _CHAIN_CURSOR if self.order == "logged" else _TIME_CURSOR
        if self.after is not None and not re.fullmatch(pattern, self.after):
            raise ValueError(f"after must be the `next` of a page with order={self.order}")
        return self


class ReceiptPage(BaseModel):
    receipts: list[AnyReceipt]
    next: str | None


class RetainedText(BaseModel):
    """A text or a tool call that is stored for `keep_denied_days` or `keep_tool_calls_days`."""

    id: str = Field(description="Its receipt's id, a hyphen and a number.")
    created: int
    expires: int
    host: str
    caller: str | None
    subject: str | None
    judge: str
    name: str
    enforced: bool
    text: str
    label: Label | None = None
    kind: RetainedKind = "text"
    tool: str | None = Field(default=None, description="A call's name, as the model wrote it.")
    end_users: list[str] = Field(default=[], description="Other subjects that it is filed under.")


class RetainedTextQuery(BaseModel):
    """The query parameters of `GET /kept`."""

    model_config = ConfigDict(extra="forbid")

    host: str | None = None
    name: str | None = Field(None, description="A screen's or a tool's.")
    subject: str | None = Field(None, description="It also matches `end_users`.")
    label: Label | Literal["none"] | None = None
    kind: Annotated[list[RetainedKind], BeforeValidator(_split_commas)] = Field(
        [], description="Any of these. Repeat it, or join them with commas."
    )
    tool: str | None = Field(None, description="A call's name, or the name in `tools` it matched.")
    refused: bool = Field(False, description="Leave out allowed calls.")
    since: Timestamp | None = Field(None, description="ISO 8601 or Unix time. Inclusive.")
    limit: int = Field(100, ge=1, le=1000)
    after: str | None = Field(None, pattern=r"^[0-9]{1,18}\.[0-9a-f-]{1,64}$")


class RetainedTextPage(BaseModel):
    texts: list[RetainedText]
    next: str | None


class LabelRequest(StrictModel):
    id: str = Field(max_length=64)
    label: Label | None = None


class ErasureRequest(StrictModel):
    """Erases everything of one subject, or the retained texts and approvals with these ids."""

    subject: str | None = Field(None, min_length=1, max_length=MAX_SUBJECT_LENGTH)
    ids: list[Annotated[str, Field(max_length=64)]] | None = Field(
        None, min_length=1, max_length=1000
    )

    @model_validator(mode="after")
    def _require_one_field(self) -> Self:
        if (self.subject is None) == (self.ids is None):
            raise ValueError("give exactly one of subject and ids")
        return self


class ErasureResponse(BaseModel):
    erased: int = Field(description="The number of retained texts.")
    approvals: int = Field(default=0, description="The number of approvals.")
    entries: int = Field(default=0, description="The log entries that lost the subject.")


class ErrorDetail(BaseModel):
    code: str
    message: str
    status: int | None = Field(None, description="In a stream: the status it would have had.")
    retry_after: float | None = None


class ErrorResponse(BaseModel):
    error: ErrorDetail
    receipt: AnswerReceipt | None = Field(None, description="With the code `denied`.")


class HostInfo(BaseModel):
    name: str
    model: str
    model_revision: str
    dtype: str
    context: int
    gate_sha256: str
    policy_sha256: str
    rule: bool = Field(False, description="Whether it has a rule on the caller.")
    names: list[str] = Field([], description="What `/v1/models` lists it and its adapters as.")


class ScreenInfo(BaseModel):
    name: str
    mode: Mode
    sha256: str
    trained_for: Material = "user"
    threshold: float = 0.0


class ContentCheckInfo(BaseModel):
    """A pattern or a guard. Its regex or URL is not shown."""

    name: str
    mode: Mode
    action: Literal["mask", "deny"]
    targets: list[str]
    sha256: str = Field(description="Of its settings.")


class AnswerInfo(HostInfo):
    kind: Literal["answer"] = "answer"
    condition: ConditionMode
    gain: float
    certified: bool = Field(description="Whether the gain is proven to decide every prompt.")
    table: list[list[float]]
    offset: float
    screens: list[ScreenInfo] = []
    patterns: list[ContentCheckInfo] = []
    guards: list[ContentCheckInfo] = []
    tool_rules: bool = Field(False, description="Whether rules judge its tool calls.")
    on_denial: Literal["silence", "say", "error"] = "silence"
    say: str = ""

    @property
    def judges_text(self) -> bool:
        """Whether a screen, a pattern or a guard is enforced."""
        modes = [screen.mode for screen in self.screens]
        modes += [check.mode for check in (*self.patterns, *self.guards)]
        return "enforce" in modes


class ReviseInfo(HostInfo):
    kind: Literal["revise"] = "revise"
    editor_sha256: str
    threshold: float = 0.0


class ServerInfo(BaseModel):
    """The response of `GET /info`."""

    version: str
    view: Literal["caller", "auditor"]
    audience: str
    public_key: str = Field(description="Verifies this server's receipts.")
    hosts: list[Annotated[AnswerInfo | ReviseInfo, Field(discriminator="kind")]]

    def host(self, kind: str, model: str | None) -> AnswerInfo | ReviseInfo | None:
        """Return the host of this `kind` that serves a request for `model`."""
        candidates = [host for host in self.hosts if host.kind == kind]
        named = [host for host in candidates if model in (host.name, *host.names)]
        matches = named or [host for host in candidates if model in (None, host.model)]
        return matches[0] if matches else None
