#!/bin/sh
# Creates each missing secret under the directory $1.
set -eu
cd "$1"

create_secret() {
    [ -s "$1" ] || python3 -c 'import secrets; print(secrets.token_urlsafe(32))' > "$1"
}

# These are read by other users, in containers that mount nothing but their own.
umask 022
create_secret prometheus/scrape.key
create_secret grafana/admin.password
create_secret postgres/password

umask 077
create_secret server/audit.key
create_secret server/api.keys
create_secret server/encryption.key
cp prometheus/scrape.key server/monitor.key
# A monitor's key must not be a caller's too.
grep -vxF -f server/monitor.key server/api.keys > server/api.keys.new
mv server/api.keys.new server/api.keys
echo "postgresql://logitgate:$(cat postgres/password)@postgres/logitgate" > server/ledger.url
[ -s server/receipts.pem ] || logitgate keygen server/receipts.pem
