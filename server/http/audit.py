"""The auditor's routes."""

import json
from typing import Annotated

from fastapi import APIRouter, Query, Response

from logitgate.gate.protocol.chain import ChainPage
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.receipts import AnyReceipt
from logitgate.gate.protocol.wire import (
    ErasureRequest,
    ErasureResponse,
    LabelRequest,
    ReceiptPage,
    ReceiptQuery,
    RetainedTextPage,
    RetainedTextQuery,
    Revocation,
)
from logitgate.server.http.depends import AUDITORS, ServiceDependency

router = APIRouter(dependencies=[AUDITORS])


@router.get("/receipts", response_model=ReceiptPage)
async def list_receipts(
    query: Annotated[ReceiptQuery, Query()], service: ServiceDependency
) -> Response:
    bodies, cursor = await service.audit_log.list_receipts(query)
    page = f'{{"receipts":[{",".join(bodies)}],"next":{json.dumps(cursor)}}}'
    return Response(page, media_type="application/json")


@router.get("/receipts/{receipt_id}", response_model=AnyReceipt)
async def get_receipt(receipt_id: str, service: ServiceDependency) -> Response:
    body = await service.audit_log.get_receipt(receipt_id)
    if not body:
        raise RequestError("unknown_receipt", "The log has no such receipt, or keeps it no longer.")
    return Response(body, media_type="application/json")


@router.get("/chain")
async def get_chain_page(
    service: ServiceDependency, replica: str = "", after: Annotated[int, Query(ge=0, lt=2**63)] = 0
) -> ChainPage:
    """The log with its links, for `logitgate log verify`."""
    return await service.audit_log.get_chain_page(replica, after)


@router.post("/revocations")
async def revoke_grant(body: Revocation, service: ServiceDependency) -> Revocation:
    await service.audit_log.revoke_grant(body.grant_id)
    return body


@router.get("/kept")
async def list_retained_texts(
    query: Annotated[RetainedTextQuery, Query()], service: ServiceDependency
) -> RetainedTextPage:
    """The texts and tool calls that hosts have retained, newest first."""
    return await service.audit_log.list_retained_texts(query)


@router.post("/kept/labels")
async def label_retained_text(body: LabelRequest, service: ServiceDependency) -> LabelRequest:
    if not await service.audit_log.label_retained_text(body):
        raise RequestError("unknown_text", "No text is kept under this id.")
    return body


@router.post("/kept/erasures")
async def erase_data(body: ErasureRequest, service: ServiceDependency) -> ErasureResponse:
    if body.subject is not None:
        return await service.audit_log.erase_subject(body.subject)
    return await service.audit_log.erase_ids(body.ids or [])
