"""Which edits of a config are applied without a signal, and which keys a refused edit revokes."""

import asyncio
import copy
import random
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from logitgate.clients import keys
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.audit.retention import get_retention
from logitgate.server.config import find_unsafe_removals, load_config
from logitgate.server.errors import ConfigError
from logitgate.server.process.reloading import Reloader
from logitgate.server.service import Service
from tests.support.servers import format_toml, write_config

ANN, BOB, AUDIT = "ann-key-0123456789", "bob-key-0123456789", "audit-key-0123456789"
ISSUER = {"issuer": "https://id.example", "audience": "a", "typ": "at+jwt"}
HOST = {"kind": "answer", "model": "m", "tool_parser": "hermes"}
SCREEN = {"path": "shipped:banking"}
TOOLS = {"find": "true", "shell": "false"}


def find_removals(directory, previous, loaded):
    """`previous` and `loaded` hold top-level settings, and those of one host under `host`."""

    def load(settings):
        settings = dict(settings)
        hosts = {"a": HOST | settings.pop("host", {})} | settings.pop("hosts", {})
        return load_config(write_config(directory, hosts=hosts, **settings))

    return find_unsafe_removals(load(previous), load(loaded))


@pytest.mark.parametrize(
    ("previous", "loaded", "expected"),
    [
        ({"rule": "false"}, {}, ["rule"]),
        ({"rule": "false"}, {"rule": "true"}, []),
        ({"unread": ["context"]}, {}, ["unread"]),
        ({"unread": ["a", "b"]}, {"unread": ["b", "c"]}, ["unread[0]"]),
        ({"on_denial": "error"}, {}, ["on_denial"]),
        ({"on_denial": "silence"}, {}, []),
        ({"condition": "required"}, {}, ['condition = "required"']),
        ({"condition": "required"}, {"condition": "optional"}, ['condition = "required"']),
        ({"keep_denied_days": 7, "keep_tool_calls_days": 7}, {}, []),
        ({"tools": TOOLS}, {}, ["tools"]),
        ({"tools": {}}, {}, ["tools"]),
        ({"tools": TOOLS}, {"shadow_tools": TOOLS}, ["tools"]),
        ({"shadow_tools": TOOLS}, {"tools": TOOLS}, []),
        ({"shadow_tools": TOOLS | {"*": "true"}}, {"shadow_tools": {"*": "true"}}, []),
        ({"tools": TOOLS}, {"tools": {"find": "true"}}, []),
        ({"tools": TOOLS | {"*": "true"}}, {"tools": TOOLS}, []),
        ({"tools": {"*": "true", "shell": "false"}}, {"tools": {"*": "true"}}, ["tools.shell"]),
        ({"tools": {"*": "true", "a_*": "false"}}, {"tools": {"*": "true"}}, ["tools.a_*"]),
        ({"screens": [SCREEN]}, {}, ["screens[0]"]),
        ({"screens": [SCREEN]}, {"screens": [{"path": "other"}]}, ["screens[0]"]),
        ({"screens": [SCREEN | {"mode": "shadow"}]}, {}, []),
        ({"screens": [SCREEN | {"mode": "shadow"}]}, {"screens": [SCREEN]}, []),
        (
            {"screens": [SCREEN]},
            {"screens": [SCREEN | {"mode": "shadow"}]},
            ['screens[0].mode = "enforce"'],
        ),
        (
            {"screens": [SCREEN | {"threshold": -1}]},
            {"screens": [{"path": "new"}, SCREEN]},
            ["screens[0].threshold"],
        ),
        (
            {"screens": [{"path": "v1", "name": "topic"}]},
            {"screens": [{"path": "v2", "name": "topic"}]},
            [],
        ),
    ],
)
def test_a_removal_from_a_host_needs_a_signal_unless_it_cannot_loosen(
    tmp_path, previous, loaded, expected
):
    removals = find_removals(tmp_path, {"host": previous}, {"host": loaded})
    assert removals == [f"hosts.a.{key}" for key in expected]


@pytest.mark.parametrize(
    ("previous", "loaded", "expected"),
    [
        ({"api_keys": [ANN, BOB]}, {"api_keys": [BOB]}, []),
        ({"api_keys_file": "keys", "grant_keys": ["a.pub"], "issuers": [ISSUER]}, {}, []),
        ({"callers": {"ann": {"key": ANN, "max_requests": 1}}}, {}, []),
        ({"callers": {"ann": {"key": ANN}}}, {"callers": {"ann": {"key_file": "ann"}}}, []),
        (
            {"callers": {"ann": {"key": ANN, "max_requests": 1, "claims": {"a": 1, "b": [1, 2]}}}},
            {"callers": {"ann": {"key": ANN, "claims": {"b": [1]}}}},
            ["callers.ann.max_requests", "callers.ann.claims.a", "callers.ann.claims.b[1]"],
        ),
        (
            {"issuers": [ISSUER | {"require": {"azp": "app"}}]},
            {"issuers": [ISSUER | {"issuer": "https://new.example"}, ISSUER]},
            ["issuers[0].require"],
        ),
        ({"audit_key": AUDIT}, {}, ["audit_key"]),
        ({"hosts": {"b": HOST}}, {}, ["hosts.b"]),
    ],
)
def test_a_removal_from_the_top_level_needs_a_signal_unless_it_revokes(
    tmp_path, previous, loaded, expected
):
    assert find_removals(tmp_path, previous, loaded) == expected


def test_a_file_truncated_at_any_line_is_refused_unless_it_lost_only_safe_settings(tmp_path):
    unsafe = {"rule": "false", "unread": ["context"], "on_denial": "error", "tools": TOOLS}
    unsafe |= {"condition": "required", "screens": [SCREEN]}
    safe = {"shadow_tools": TOOLS, "keep_denied_days": 3, "keep_tool_calls_days": 3}
    path, generator = tmp_path / "config.toml", random.Random(0)

    def load(names):
        table = HOST | {name: (unsafe | safe)[name] for name in names}
        lines = [f"{name} = {format_toml(value)}" for name, value in table.items()]
        path.write_text("\n".join(["[hosts.a]", *lines]))
        return load_config(str(path))

    for _ in range(10):
        names = generator.sample([*unsafe, *safe], len(unsafe | safe))
        complete = load(names)
        for length in range(len(names)):
            is_refused = bool(find_unsafe_removals(complete, load(names[:length])))
            assert is_refused == bool(unsafe.keys() & names[length:])


class ReloadableService:
    """A real `Service` and `Reloader`, with no engine."""

    def __init__(self, directory, settings):
        self.directory, self.settings = directory, copy.deepcopy(settings)
        path = write_config(directory, **settings)
        self.reloader = Reloader(directory / "config.toml", lambda: load_config(path))
        self.service = Service(self.reloader.config)

    def reload(self, *, signalled=False):
        """Write `settings`, reload, and return whether the config was applied."""
        write_config(self.directory, **self.settings)
        return self.reload_files(signalled=signalled)

    def reload_files(self, *, signalled=False):
        if signalled:
            self.reloader.signalled.set()
        asyncio.run(self.reloader.reload_config(self.service))
        return self.service.metrics.config_up.collect()[0].samples[0].value == 1

    def get_accepted_keys(self, *candidates):
        async def is_accepted(key):
            try:
                await self.service.snapshot.callers.identify_caller(key)
            except RequestError:
                return False
            return True

        return [key for key in candidates if asyncio.run(is_accepted(key))]


@pytest.fixture
def create_service(tmp_path):
    with ExitStack() as stack:

        def create(host=None, **settings):
            settings = {"hosts": {"a": HOST | {"rule": "false"} | (host or {})}} | settings
            running = ReloadableService(tmp_path, settings)
            stack.enter_context(closing(running.service.audit_log))
            return running

        yield create


@pytest.fixture(autouse=True)
def _private_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITGATE_STATE_DIR", str(tmp_path / "state"))


@pytest.mark.parametrize(
    "edit", [{"hosts": {"a": HOST}}, {"grant_keys": ["missing.pub"]}], ids=["removal", "error"]
)
def test_a_refused_edit_revokes_the_keys_that_it_removes_and_adds_none(create_service, edit):
    running = create_service(api_keys=[ANN], callers={"bob": {"key": BOB}})
    new_key = "new-key-0123456789"
    running.settings |= edit | {"api_keys": [ANN, new_key], "callers": {}}
    assert not running.reload()
    assert running.get_accepted_keys(ANN, BOB, new_key) == [ANN]


@pytest.mark.parametrize("signalled", [False, True])
def test_revoking_the_last_key_locks_the_server_until_a_key_is_added(create_service, signalled):
    running = create_service(api_keys=[ANN], audit_key=AUDIT)
    del running.settings["api_keys"]
    assert not running.reload(signalled=signalled)
    assert running.get_accepted_keys(ANN, "", AUDIT) == [AUDIT]
    assert not running.reload(signalled=signalled)
    running.settings["api_keys"] = [BOB]
    assert running.reload()
    assert running.get_accepted_keys(ANN, BOB) == [BOB]


def test_a_key_file_revokes_beside_an_invalid_config_and_when_it_is_emptied(
    create_service, tmp_path
):
    key_file = tmp_path / "keys"
    key_file.write_text(f"{ANN}\n{BOB}\n")
    running = create_service(api_keys_file="keys")
    (tmp_path / "config.toml").write_text("[hosts")
    key_file.write_text(ANN)
    assert not running.reload_files()
    assert running.get_accepted_keys(ANN, BOB) == [ANN]
    key_file.write_text("")
    assert not running.reload()
    assert running.get_accepted_keys(ANN, BOB, "") == []


def test_the_last_grant_key_is_revoked_though_a_signed_host_needs_one(create_service, tmp_path):
    paths = [str(keys.create_key_pair(tmp_path / f"{name}.pem")) for name in "ab"]
    running = create_service({"condition": "signed"}, grant_keys=paths)
    del running.settings["hosts"]["a"]["rule"]
    running.settings["grant_keys"].pop()
    assert not running.reload()
    assert running.service.snapshot.grant_keys == (keys.load_public(tmp_path / "a.pub"),)
    running.settings["grant_keys"].pop()
    assert not running.reload(signalled=True)
    assert running.service.snapshot.grant_keys == ()


def test_a_confirmed_removal_does_not_block_later_edits(create_service):
    running = create_service()
    del running.settings["hosts"]["a"]["rule"]
    assert not running.reload()
    assert not running.reload()
    assert running.reload(signalled=True)
    running.settings["hosts"]["a"]["unread"] = ["context"]
    assert running.reload()


def test_a_removed_host_cannot_return_without_its_rule(create_service):
    running = create_service(hosts={"a": HOST, "b": HOST | {"rule": "false"}})
    del running.settings["hosts"]["b"]
    assert running.reload(signalled=True)
    assert running.reload()
    running.settings["hosts"]["b"] = HOST
    assert not running.reload()


def test_a_second_caller_is_refused_while_the_running_connector_ignores_the_salt(create_service):
    engine = {"kv_transfer_config": {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}}
    running = create_service({"engine": engine}, api_keys=[ANN])
    running.settings["api_keys"].append(BOB)
    del running.settings["hosts"]["a"]["engine"]
    assert not running.reload(signalled=True)
    assert running.get_accepted_keys(ANN, BOB) == [ANN]


def test_a_file_that_changes_while_it_is_read_is_not_applied(create_service, monkeypatch):
    running = create_service(api_keys=[ANN])
    prepare_reload = running.service.prepare_reload

    def prepare_during_write(config):
        write_config(running.directory, **running.settings | {"api_keys": [ANN, BOB]})
        return prepare_reload(config)

    monkeypatch.setattr(running.service, "prepare_reload", prepare_during_write)
    running.settings["api_keys"] = [BOB]
    running.reload()
    assert running.get_accepted_keys(ANN, BOB) == [ANN]


def test_a_requested_reload_names_the_changed_settings_and_files(create_service, tmp_path):
    (tmp_path / "keys").write_text(ANN)
    running = create_service(api_keys_file="keys")
    (tmp_path / "keys").write_text(f"{ANN}\n{AUDIT}")
    write_config(tmp_path, **running.settings, callers={"bob": {"key": BOB}}, receipt_days=1)

    async def request_twice():
        watcher = asyncio.create_task(running.reloader.watch_config(running.service))
        results = [await running.reloader.request_reload() for _ in range(2)]
        watcher.cancel()
        return results

    first, second = asyncio.run(request_twice())
    assert (first.changed, second.changed) == (["callers.bob", "api_keys_file"], [])
    assert first.needs_restart == second.needs_restart == ["receipt_days"]


def test_tool_rules_are_checked_against_the_running_parser(create_service):
    running = create_service(hosts={"a": {"kind": "answer", "model": "m"}})
    running.service.hosts = [
        SimpleNamespace(name="a", kind="answer", settings=running.service.config.hosts["a"])
    ]
    running.settings["hosts"]["a"] = HOST | {"tools": TOOLS}
    config = load_config(write_config(running.directory, **running.settings))
    with pytest.raises(ConfigError, match="need a tool_parser"):
        running.service.prepare_reload(config)


def test_retention_follows_an_applied_config_but_not_a_refused_one(create_service):
    running = create_service({"keep_denied_days": 7})
    sweeper = running.service.audit_log._sweeper
    initial = sweeper.retention
    running.settings["hosts"]["a"] = HOST
    assert (running.reload(), sweeper.retention) == (False, initial)
    assert running.reload(signalled=True)
    assert sweeper.retention == get_retention(running.reloader.config) != initial
