"""The typed HTTP client. `Client` and `AsyncClient` inherit the same operations."""

import json
from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack
from urllib.parse import quote

from httpx_sse import ServerSentEvent
from pydantic import BaseModel, TypeAdapter

from logitgate.clients.errors import APIError
from logitgate.clients.operation import IteratorOperation, Operation
from logitgate.clients.transport import (
    AsyncTransport,
    HttpRequest,
    PagedCall,
    ResultPage,
    SingleCall,
    StreamCall,
    SyncTransport,
)
from logitgate.gate.protocol import wire
from logitgate.gate.protocol.approvals import Approval, ApprovalList
from logitgate.gate.protocol.chain import ChainPage
from logitgate.gate.protocol.receipts import AnyReceipt
from logitgate.gate.protocol.reload import ReloadResult
from logitgate.gate.protocol.wire import Delta, GenerateResponse, ReviseResponse, ServerInfo
from logitgate.gate.screen.passage.frame import FrameConfig

MAX_PAGE_SIZE = 1000
_RECEIPT_ADAPTER: TypeAdapter[AnyReceipt] = TypeAdapter(AnyReceipt)
_JSON_ADAPTER: TypeAdapter[object] = TypeAdapter(Any)


class _ResponseWithReceipt(BaseModel):
    receipt: AnyReceipt


class GenerateOptions(TypedDict, total=False):
    """The optional fields of `POST /generate`. `grant` is sent as the header `X-Grant`."""

    model: str | None
    max_tokens: int | None
    temperature: float
    top_p: float
    intervention: Literal["reverse", "sham"] | None
    grant: str | None


class ReviseOptions(TypedDict, total=False):
    """The optional fields of `POST /revise`."""

    model: str | None
    intervention: Literal["keep", "replace"] | None
    include_state: bool
    threshold: float | None
    suggest: bool


class ApiOperations:
    """The server's routes. Each method builds a call, and its decorator sends it."""

    @Operation
    def generate(
        self, question: str, condition: str | None = None, **options: Unpack[GenerateOptions]
    ) -> SingleCall[GenerateResponse]:
        """Return the answer to `question`, with its receipt."""
        request = _build_generate_request(question=question, condition=condition, **options)
        return SingleCall(request, GenerateResponse.model_validate_json)

    @IteratorOperation
    def stream(
        self, question: str, condition: str | None = None, **options: Unpack[GenerateOptions]
    ) -> StreamCall[Delta | GenerateResponse]:
        """Yield each delta of the answer, and then the whole response with its receipt."""
        request = _build_generate_request(
            question=question, condition=condition, stream=True, **options
        )
        return StreamCall(request, _parse_stream_event)

    @Operation
    def revise(
        self, source: str, draft: str, **options: Unpack[ReviseOptions]
    ) -> SingleCall[ReviseResponse]:
        """Check `draft` against `source`, and return the kept or edited text."""
        request = HttpRequest("/revise", omit_none(source=source, draft=draft, **options))
        return SingleCall(request, ReviseResponse.model_validate_json)

    @Operation
    def exchange(
        self, path: str, request: dict[str, Any], headers: dict[str, str] | None = None
    ) -> SingleCall[dict[str, Any]]:
        """POST `request` to a model route, and return the JSON response with its receipt.

        A denial is returned and not raised, also on a host with `on_denial = "error"`.
        """
        http_request = HttpRequest(path, omit_none(**request), headers=headers or {})
        return SingleCall(http_request, _parse_raw_response, accept_denial=True)

    @Operation
    def info(self) -> SingleCall[ServerInfo]:
        """Return the server's hosts, its public key, and the view that the key has."""
        return SingleCall(HttpRequest("/info"), ServerInfo.model_validate_json)

    @Operation
    def receipt(self, receipt_id: str) -> SingleCall[AnyReceipt]:
        """Return the full receipt from the audit log. Requires the audit key."""
        request = HttpRequest(f"/receipts/{quote(receipt_id, safe='')}")
        return SingleCall(request, _RECEIPT_ADAPTER.validate_json)

    @IteratorOperation
    def receipts(self, /, **filters: Any) -> PagedCall[AnyReceipt]:
        """Yield the receipts that match the filters of `GET /receipts`. Requires the audit key."""
        return _build_paged_call("/receipts", filters, wire.ReceiptPage, lambda page: page.receipts)

    @Operation
    def get_receipt_page(self, /, **filters: Any) -> SingleCall[wire.ReceiptPage]:
        """Return one page of `GET /receipts`, with its `next` cursor. Requires the audit key."""
        return SingleCall(
            _build_page_request("/receipts", filters), wire.ReceiptPage.model_validate_json
        )

    @IteratorOperation
    def chain(self) -> PagedCall[ChainPage]:
        """Yield the log's hash chain in pages, the last one empty. Requires the audit key."""
        return _build_chain_call({})

    @Operation
    def revoke(self, grant_id: str) -> SingleCall[None]:
        """Revoke the grant with this id. Requires the audit key."""
        return SingleCall(HttpRequest("/revocations", {"grant_id": grant_id}), _discard_json)

    @IteratorOperation
    def kept(self, /, **filters: Any) -> PagedCall[wire.RetainedText]:
        """Yield the retained texts that match the filters of `GET /kept`, newest first.

        Requires the audit key.
        """
        return _build_paged_call("/kept", filters, wire.RetainedTextPage, lambda page: page.texts)

    @Operation
    def label(self, text_id: str, label: wire.Label | None) -> SingleCall[None]:
        """Set the correct verdict of a retained text, or clear it. Requires the audit key."""
        request = HttpRequest("/kept/labels", omit_none(id=text_id, label=label))
        return SingleCall(request, _discard_json)

    @Operation
    def erase(self, subject: str) -> SingleCall[int]:
        """Erase the data of `subject`, and return its count of texts. Requires the audit key."""
        request = HttpRequest("/kept/erasures", {"subject": subject})
        return SingleCall(
            request, lambda body: wire.ErasureResponse.model_validate_json(body).erased
        )

    @Operation
    def erase_records(
        self, *, subject: str | None = None, ids: list[str] | None = None
    ) -> SingleCall[wire.ErasureResponse]:
        """Erase the data of `subject`, or the retained texts and approvals with `ids`.

        Return the count of each kind of record. Requires the audit key.
        """
        request = HttpRequest("/kept/erasures", omit_none(subject=subject, ids=ids))
        return SingleCall(request, wire.ErasureResponse.model_validate_json)

    @Operation
    def list_approvals(self) -> SingleCall[list[Approval]]:
        """Return the pending approvals, oldest first. Requires an approver's or the audit key."""
        return SingleCall(
            HttpRequest("/approvals"), lambda body: ApprovalList.model_validate_json(body).approvals
        )

    @Operation
    def get_approval(self, approval_id: str) -> SingleCall[Approval]:
        """Return an approval, pending or decided. Requires an approver's or the audit key."""
        return _build_approval_call(approval_id, None)

    @Operation
    def approve_call(self, approval_id: str, note: str | None = None) -> SingleCall[Approval]:
        """Let a pending call through, once. Requires an approver's or the audit key."""
        return _build_approval_call(approval_id, omit_none(approve=True, note=note))

    @Operation
    def reject_call(self, approval_id: str, note: str | None = None) -> SingleCall[Approval]:
        """Deny a pending call. A retry gives `note` to the model. Requires the same key."""
        return _build_approval_call(approval_id, omit_none(approve=False, note=note))

    @Operation
    def reload(self) -> SingleCall[ReloadResult]:
        """Reload the config as SIGHUP does, and return what changed. Requires the audit key."""
        return SingleCall(HttpRequest("/reload", {}), ReloadResult.model_validate_json)

    @Operation
    def states(
        self, texts: list[str], model: str | None = None, frame: FrameConfig | None = None
    ) -> SingleCall[wire.StatesResponse]:
        """Return a host's final hidden state for each of `texts`. Requires the audit key."""
        body = omit_none(texts=texts, model=model, frame=frame and frame.model_dump())
        return SingleCall(HttpRequest("/states", body), wire.StatesResponse.model_validate_json)

    @Operation
    def token_states(self, texts: list[list[str]]) -> SingleCall[wire.TokenStatesResponse]:
        """Return the reader's state for every token of `texts`, each a list of parts.

        Requires the audit key. The first call may wait for the reader to start.
        """
        request = HttpRequest("/token-states", {"texts": texts})
        return SingleCall(request, wire.TokenStatesResponse.model_validate_json)


class Client(ApiOperations, SyncTransport):
    """The blocking client. `key` is an API key or, for the auditor's view, the audit key."""


class AsyncClient(ApiOperations, AsyncTransport):
    """The asyncio client, with the same methods and parameters as `Client`."""


def omit_none(**fields: Any) -> dict[str, Any]:
    """Return the fields that are not None: the JSON body that is sent, and that a grant binds."""
    return {name: value for name, value in fields.items() if value is not None}


def _build_generate_request(grant: str | None = None, **fields: Any) -> HttpRequest:
    headers = {} if grant is None else {"X-Grant": grant}
    return HttpRequest("/generate", omit_none(**fields), headers=headers)


def _build_approval_call(approval_id: str, body: dict[str, Any] | None) -> SingleCall[Approval]:
    request = HttpRequest(f"/approvals/{quote(approval_id, safe='')}", body)
    return SingleCall(request, Approval.model_validate_json)


def _build_page_request(path: str, filters: dict[str, Any]) -> HttpRequest:
    return HttpRequest(path, query=omit_none(**{"limit": MAX_PAGE_SIZE} | filters))


def _build_paged_call[Page: (wire.ReceiptPage, wire.RetainedTextPage), Item](
    path: str,
    filters: dict[str, Any],
    page_type: type[Page],
    get_items: Callable[[Page], list[Item]],
) -> PagedCall[Item]:
    def parse_page(body: bytes) -> ResultPage[Item]:
        page = page_type.model_validate_json(body)
        # With `order=logged`, the last page repeats the cursor.
        if page.next in (None, filters.get("after")):
            return ResultPage(get_items(page), None)
        next_call = _build_paged_call(path, filters | {"after": page.next}, page_type, get_items)
        return ResultPage(get_items(page), next_call)

    return SingleCall(_build_page_request(path, filters), parse_page)


def _build_chain_call(query: dict[str, Any]) -> PagedCall[ChainPage]:
    def parse_page(body: bytes) -> ResultPage[ChainPage]:
        page = ChainPage.model_validate_json(body)
        if not page.entries:
            return ResultPage([page], None)
        last_entry = page.entries[-1]
        next_query = {"replica": last_entry.replica, "after": last_entry.sequence}
        return ResultPage([page], _build_chain_call(next_query))

    return SingleCall(HttpRequest("/chain", query=query), parse_page)


def _parse_stream_event(event: ServerSentEvent) -> Delta | GenerateResponse:
    if event.event == "error":
        body = wire.ErrorResponse.model_validate_json(event.data)
        error = body.error
        status = error.status or 500
        raise APIError(status, error.code, error.message, error.retry_after, body.receipt)
    if event.event == "done":
        return GenerateResponse.model_validate_json(event.data)
    return Delta.model_validate_json(event.data)


def _parse_raw_response(body: bytes) -> dict[str, Any]:
    _ResponseWithReceipt.model_validate_json(body)
    return dict(json.loads(body))


def _discard_json(body: bytes) -> None:
    """Check that `body` is JSON, so that another service's 200 is not taken for success."""
    _JSON_ADAPTER.validate_json(body)
