#!/bin/sh
# Takes PROGRAM:PACKAGE pairs. A program that is not on the PATH comes from conda-forge, into
# .servers in the checkout.
set -eu
prefix="$(cd "$(dirname "$0")/.." && pwd)/.servers"
missing=""
for pair in "$@"; do
  program="${pair%%:*}"
  command -v "$program" >/dev/null || [ -x "$prefix/bin/$program" ] || missing="$missing ${pair#*:}"
done
[ -n "$missing" ] || exit 0

[ -d "$prefix/conda-meta" ] && action=install || action=create
for installer in micromamba mamba conda; do
  if command -v "$installer" >/dev/null; then
    # shellcheck disable=SC2086
    exec "$installer" "$action" --yes --quiet --prefix "$prefix" \
      --override-channels --channel conda-forge $missing
  fi
done
echo "Not found:$missing. Put them on the PATH, or install micromamba, mamba or conda." >&2
exit 1
