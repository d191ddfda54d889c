# shellcheck shell=bash
# A bash context. guest-init's `interpreter.rs` has the protocol.
#
# The shell is an interactive one, since only that abandons a command at an interrupt and lives on.
# It reads this file again at its first prompt, and each cell's line of input as a command.

if [[ $- != *i* ]]; then
  # Without a terminal bash starts with a warning, so standard error is hidden until then.
  _spacelet_folder=$1 PROMPT_COMMAND="source $0" \
    exec -a bash "$BASH" --norc --noediting +m +H +o history -i 3>&2 2>/dev/null
fi

exec 2>&3 3>&-
export -n _spacelet_folder PROMPT_COMMAND
unset HISTFILE MAILCHECK
PS1='' PS2='' PROMPT_COMMAND=_spacelet_end
_spacelet_number=0
declare -a _spacelet_undo=()

# An alias, because inside a function the cell's `declare` would be local.
# shellcheck disable=SC2139 # The folder never changes.
alias _spacelet_run="_spacelet_begin; builtin source $_spacelet_folder/cell </dev/null"

# Usage: _spacelet_report KIND [NAME VALUE]...
_spacelet_report() {
  local kind=$1 body=''
  shift
  while (($# > 0)); do
    body+="${#2} $1"$'\n'$2
    shift 2
  done
  builtin printf '%s %d %d\n%s' "$kind" "$_spacelet_number" "${#body}" "$body" \
    >"$_spacelet_folder/reports"
}

_spacelet_begin() {
  local _spacelet_pair _spacelet_name
  while IFS='' builtin read -r -d '' _spacelet_pair; do
    _spacelet_name=${_spacelet_pair%%=*}
    [[ $_spacelet_name =~ ^[A-Za-z_][A-Za-z_0-9]*$ ]] || continue
    _spacelet_undo+=("unset $_spacelet_name")
    [[ ! -v $_spacelet_name ]] || _spacelet_undo+=("export $_spacelet_name=${!_spacelet_name@Q}")
    builtin export "${_spacelet_pair?}"
  done <"$_spacelet_folder/variables"
  _spacelet_report began
}

_spacelet_end() {
  local _spacelet_status=$? _spacelet_step
  PS1=''
  for _spacelet_step in "${_spacelet_undo[@]}"; do builtin eval "$_spacelet_step"; done
  _spacelet_undo=()
  if ((_spacelet_status != 0)); then
    _spacelet_report error name ExitStatus value "$_spacelet_status" traceback ''
  fi
  _spacelet_report 'done'
}
