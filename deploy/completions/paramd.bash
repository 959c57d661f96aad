# Bash completion for paramd's programs. Commands, flags and choices come from the program's own --help.

_paramd() {
  local word=$2 before=$3 command='' commands='' typed usage value
  # Bash makes a word of the = in --flag=value.
  [[ $word == = ]] && word=''
  [[ $before == = ]] && before=${COMP_WORDS[COMP_CWORD - 2]}

  if [[ ${1##*/} == paramctl ]]; then
    commands=$("$1" --help 2>/dev/null | sed -n 's/^  \([a-z][a-z-]*\)  .*/\1/p')
    for typed in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
      [[ -z $command ]] && grep -qxF -e "$typed" <<<"$commands" && command=$typed
    done
  fi
  usage=$("$1" ${command:+"$command"} --help 2>/dev/null)
  value=$(awk -v flag="$before" 'index($0, "  " flag " ") == 1 && index($0, "  " flag "  ") != 1 { print $2; exit }' \
    <<<"$usage")

  local choices=''
  if [[ $before == --* && $value ]]; then
    [[ $value =~ ^[a-z0-9|-]+$ ]] && choices=${value//|/ }
  elif [[ $commands && -z $command ]]; then
    choices=$commands
  elif [[ $word == -* || -z $commands ]]; then
    choices=$(sed -n 's/^  \(--[a-z0-9_-]*\).*/\1/p' <<<"$usage")
  fi
  # With no choices, Bash offers files.
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _paramd paramd paramctl paramd-bench
