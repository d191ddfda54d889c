# shellcheck shell=bash
# Runs before each command of `run_command`, in the same shell.
#
# Each command has a shell of its own, so that `exit`, `set -e` or a timeout ends nothing else. The
# shell starts from the state that the last one left in a file, and writes that file when it ends.

export -n _spacelet_setup _spacelet_command _spacelet_file

# Sets _spacelet_names to the variables that are not bash's own, or this script's.
_spacelet_find_names() {
  local IFS=$'\n' _spacelet_name
  _spacelet_names=()
  for _spacelet_name in $(builtin compgen -v); do
    case $_spacelet_name in
      _ | _spacelet_* | BASH | BASH_* | BASHOPTS | BASHPID | COMP_WORDBREAKS | DIRSTACK | EPOCH*) ;;
      EUID | FUNCNAME | GROUPS | HISTCMD | IFS | LINENO | OPTIND | PIPESTATUS | PPID | PWD) ;;
      RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) ;;
      *) _spacelet_names+=("$_spacelet_name") ;;
    esac
  done
}

# Prints the state as a script. Call it in a subshell.
_spacelet_print_state() {
  builtin set +eux
  _spacelet_find_names
  builtin unset -f _spacelet_find_names _spacelet_print_state _spacelet_save _spacelet_finish
  builtin printf '_spacelet_folder=%q\n' "$PWD"
  builtin declare -p _spacelet_given
  builtin umask -p
  builtin shopt -p dotglob extglob globstar nocaseglob nullglob
  builtin declare -p "${_spacelet_names[@]}"
  builtin declare -f
  builtin alias -p
}

_spacelet_save() {
  builtin local _spacelet_new
  _spacelet_new=$(_spacelet_print_state) || builtin true
  # A command that changed nothing must not undo what another changed at the same time.
  if [[ $_spacelet_new != "$_spacelet_state" ]]; then
    _spacelet_state=$_spacelet_new
    (
      builtin umask 077
      builtin printf '%s\n' "$_spacelet_state" >|"$_spacelet_file.$$" &&
        builtin command -p mv -f "$_spacelet_file.$$" "$_spacelet_file"
    ) || builtin true
  fi
}

# Follows the command, which may have replaced the trap below.
_spacelet_finish() {
  builtin local _spacelet_status=$?
  _spacelet_save
  _spacelet_is_saved=1
  builtin return "$_spacelet_status"
}

trap '{ [[ -v _spacelet_is_saved ]] || _spacelet_save; } 2>/dev/null' EXIT

# The variables that the sandbox gives each process. One that starts from a snapshot may give others.
declare -A _spacelet_given=() _spacelet_given_now=()
_spacelet_find_names
for _spacelet_name in "${_spacelet_names[@]}"; do
  [[ ${!_spacelet_name@a} != *x* ]] || _spacelet_given_now[$_spacelet_name]=${!_spacelet_name}
done

_spacelet_state=''
_spacelet_folder=$PWD
if [[ -f $_spacelet_file ]]; then
  _spacelet_state=$(<"$_spacelet_file")
  unset -v "${_spacelet_names[@]}"
  eval "$_spacelet_state"
fi
for _spacelet_name in "${!_spacelet_given_now[@]}"; do
  _spacelet_value=${_spacelet_given_now[$_spacelet_name]}
  if [[ ! -v _spacelet_given[$_spacelet_name] || ${_spacelet_given[$_spacelet_name]} != "$_spacelet_value" ]]; then
    _spacelet_given[$_spacelet_name]=$_spacelet_value
    builtin export "$_spacelet_name=$_spacelet_value"
  fi
done

if [[ $_spacelet_folder != "$PWD" ]]; then
  _spacelet_previous=${OLDPWD-}
  if ! builtin cd -- "$_spacelet_folder" 2>/dev/null; then
    # In another folder, the command could change the wrong files.
    builtin echo "$_spacelet_folder is gone, so the command was not run. The shell is now in $PWD." >&2
    builtin exit 1
  fi
  OLDPWD=$_spacelet_previous
fi
builtin shopt -s expand_aliases
