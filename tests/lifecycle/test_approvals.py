"""Limits, approvals and retries on one real server with SQLite. `test_replicas` has PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

from logitgate.clients.verification.records import parse_record
from tests.support import apis, refunds
from tests.support.servers import FORKED, ServerUnderTest


def test_limits_and_approvals_outlast_sigkill_and_sigterm_ends_a_wait(tmp_path, dense):
    hosts = refunds.build_refund_hosts(dense)
    with ServerUnderTest(tmp_path, env=FORKED, hosts=hosts) as server:
        refunds.write_refund_script(server, dense)
        assert refunds.count_released_calls([server], "limited", 50) == 3
        refunds.assert_one_approval_releases_one_reply(server, server)
        refunds.kill_while_waiting(server)

    server.script.unlink()
    with ServerUnderTest(tmp_path, env=FORKED, hosts=hosts) as server, ThreadPoolExecutor() as pool:
        refunds.write_refund_script(server, dense)
        refunds.assert_counts_and_approval_survived(server)
        for path in (apis.CHAT, apis.RESPONSES, apis.MESSAGES):
            waiting = pool.submit(refunds.ask_for_refund, server, "retried", path, stream=True)
            refunds.wait_for_replies(server, 1)
            refunds.decide_pending(server, approve=False)
            events = waiting.result()
            assert (apis.get_text(events), apis.get_calls(events)) == ("Sorry.", [])
            full = server.auditor.receipt(apis.get_receipt(events)["id"]).model_dump()
            for record in (events, full):
                assert not server.make_verifier().find_problems(parse_record("", record))
        assert server.run_cli("log", "verify").returncode == 0

        waiting = pool.submit(refunds.ask_for_refund, server, "approved")
        refunds.wait_for_replies(server, 1)
        server.process.terminate()
        assert apis.is_marked_denied(waiting.result())
        assert server.process.wait(60) == 0
