# shellcheck shell=bash
# Source this after setting `usage`, and `options` to the names of the variables that may be set.
# `--stop-stage 3` or `--stop-stage=3` sets stop_stage; for an array variable, the value is appended.
# Any other option may have only one value, unless it is in `overridable_options`.
# Positional arguments remain in "$@". Values are never evaluated.
die() {
  echo "error: $*" >&2
  exit 2
}

_seen=" "
while [[ ${1:-} == -* ]]; do
  [[ $1 != -h && $1 != --help ]] || { echo "${usage:?}" && exit 0; }
  [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
  _name=${1#--}
  _name=${_name//-/_}
  [[ $_name =~ ^[a-z_]+$ && " ${options:?} " == *" $_name "* ]] ||
    die "unknown option $1; $0 --help lists them"
  [[ -n ${2:-} && $2 != --* ]] || die "$1 needs a value; $0 --help explains it"
  if [[ $(declare -p "$_name") == "declare -a"* ]]; then
    eval "$_name+=(\"\$2\")"
  else
    if [[ $_seen == *" $_name "* && ${!_name} != "$2" ]]; then
      [[ " ${overridable_options:-} " == *" $_name "* ]] ||
        die "$1 takes one value, but got both ${!_name} and $2; remove one"
      echo "note: $1 $2 overrides $1 ${!_name}" >&2
    fi
    _seen+="$_name "
    printf -v "$_name" %s "$2"
  fi
  shift 2
done
