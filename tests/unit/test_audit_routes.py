"""The auditor's routes, on the real application with no engine."""

import asyncio
from contextlib import closing

import httpx

from logitgate.gate.protocol.wire import ReceiptPage, RetainedText
from logitgate.server.http.app import create_app
from logitgate.server.service import Service
from tests.support.audit_log import NOW, LogFixture, make_receipt

AUDIT_KEY = "an-audit-key-for-the-tests"


def test_an_auditor_follows_filters_and_erases_over_http(tmp_path):
    fields = {"created": NOW, "expires": NOW + 9999, "host": "a", "caller": "c", "enforced": True}
    fields |= {"judge": "tool", "name": "find", "kind": "denied_call", "text": "{}"}
    texts = [
        RetainedText(id="f-1", subject="ann", **fields),
        RetainedText(id="f-2", subject=None, **fields),
    ]

    async def check_routes(service, http):
        async def get_json(path, **params):
            return (await http.get(path, params=params)).raise_for_status().json()

        cursor = (await get_json("/receipts", order="logged"))["next"]
        await service.signer.record_receipt(make_receipt(0, subject="ann"), texts=texts)
        page = await get_json("/receipts", order="logged", after=cursor, refused=True)
        assert [receipt.subject for receipt in ReceiptPage(**page).receipts] == ["ann"]
        assert len((await get_json("/kept", kind="denied_call", tool="find"))["texts"]) == 2

        bad_cursor = await http.get("/receipts", params={"after": cursor})
        no_field = await http.post("/kept/erasures", json={})
        assert (bad_cursor.status_code, "order=oldest" in bad_cursor.text) == (400, True)
        assert (no_field.status_code, "subject and ids" in no_field.text) == (400, True)

        by_subject = await http.post("/kept/erasures", json={"subject": "ann"})
        by_id = await http.post("/kept/erasures", json={"ids": ["f-2"]})
        assert by_subject.json() == {"erased": 1, "approvals": 0, "entries": 1}
        assert by_id.json()["erased"] == 1
        assert (await get_json("/receipts/0"))["subject"] is None
        assert (await get_json("/chain"))["entries"][0]["disclosures"] == {}
        schemas = (await get_json("/openapi.json"))["components"]["schemas"]
        assert "call_sha256" in schemas["ApprovalRecord"]["properties"]

    async def connect_and_check(service):
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(create_app(service)),
            base_url="http://127.0.0.1",
            headers={"Authorization": f"Bearer {AUDIT_KEY}"},
        ) as http:
            await check_routes(service, http)

    service = Service(LogFixture(tmp_path).make_config(audit_key=AUDIT_KEY))
    with closing(service.audit_log):
        asyncio.run(connect_and_check(service))
