#!/usr/bin/env bash
. "$(dirname "$0")/../path.sh"
exec bwe data split "$@"
