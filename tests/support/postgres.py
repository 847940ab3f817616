"""A real PostgreSQL server of the tests' own, on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from logitgate.server.process.launch import find_free_port
from tests.support.servers import require_program, wait_until


class PostgresServer:
    def __enter__(self):
        debians = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
        self._programs = debians[-1] if debians else Path(require_program("initdb")).parent
        self._directory, self._names = Path(tempfile.mkdtemp()), itertools.count()
        # It refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._directory, self._user)
        self.port = find_free_port()
        self._run_program(
            "initdb", "--auth=trust", "--username=test", "--encoding=UTF8", "--no-sync", "data"
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self._directory}"
        self._run_program("pg_ctl", "start", "--wait", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        """Stop without a checkpoint, as a crash does."""
        self._run_program("pg_ctl", "stop", "--wait", "-D", "data", "--mode=immediate")

    def create_database(self):
        """Return the URL of a new database."""
        server, name = f"postgresql://test@127.0.0.1:{self.port}", f"log{next(self._names)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def dump_database(self, url):
        return subprocess.check_output([self._programs / "pg_dump", "--no-owner", url], text=True)

    def read_table_file(self, url, table):
        with psycopg.connect(url, autocommit=True) as db:
            db.execute("CHECKPOINT")
            (path,) = db.execute("SELECT pg_relation_filepath(%s)", [table]).fetchone()
        return (self._directory / "data" / path).read_bytes()

    def read_wal(self):
        files = (self._directory / "data/pg_wal").glob("0*")
        return b"".join(path.read_bytes() for path in files)

    def restore_database(self, dump):
        """Return the URL of a new database that holds `dump`."""
        url = self.create_database()
        command = [self._programs / "psql", "--quiet", "--set=ON_ERROR_STOP=1", url]
        subprocess.run(command, input=dump, text=True, check=True, stdout=subprocess.DEVNULL)
        return url

    @contextmanager
    def run_pooler(self, url):
        """Yield its URL behind PgBouncer, which resets a session after each transaction."""
        port, config = find_free_port(), self._directory / "pgbouncer.ini"
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=test\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\nserver_reset_query_always = 1\n"
        )
        command = [
            shutil.which("pgbouncer", path="/usr/sbin") or require_program("pgbouncer"),
            config,
        ]
        with subprocess.Popen(command, user=self._user, stderr=subprocess.DEVNULL) as pooler:
            try:
                wait_until(lambda: _is_listening(port))
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()

    def _run_program(self, name, *arguments):
        command = [self._programs / name, *arguments]
        subprocess.run(
            command, user=self._user, cwd=self._directory, check=True, stdout=subprocess.DEVNULL
        )


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
