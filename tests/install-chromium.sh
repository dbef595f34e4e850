#!/bin/sh
# Gets a Chromium for the browser tests, unless PATH has one. The argument is Playwright's command.
set -e

if command -v chromium > /dev/null; then
    exit 0
elif [ "$(id -u)" != 0 ]; then
    # This download goes to the user's cache, and is skipped if it is there already.
    "$1" install --no-shell chromium
elif grep -qsx ID=debian /etc/os-release; then
    echo "Installing Debian's chromium package for the browser tests."
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium > /dev/null
else
    "$1" install --no-shell --with-deps chromium
fi
