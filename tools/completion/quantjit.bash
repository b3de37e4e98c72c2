# shellcheck shell=bash
# Completes quantjit in bash, by asking it.
_quantjit() {
  # Bash breaks words at '=' and ':', which belong to ours.
  local line=${COMP_LINE:0:COMP_POINT} words=() word offers
  for word in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
    if [[ $line == [[:space:]]* || ${#words[@]} == 0 ]]; then words+=(""); fi
    line=${line#"${line%%[![:space:]]*}"}
    words[-1]+=${line:0:${#word}}
    line=${line:${#word}}
  done
  words=("${words[@]//[\\\"\']/}")
  words=("${words[@]/#\~\//$HOME/}")

  COMPREPLY=()
  offers=$("${words[0]}" __complete "${words[@]:1}" 2>/dev/null)
  if (($? == 3)); then
    compopt -o default
  elif [[ $offers ]]; then
    mapfile -t COMPREPLY <<<"$offers"
    COMPREPLY=("${COMPREPLY[@]%%$'\t'*}")
    # Only $2, the word's last piece, is replaced.
    COMPREPLY=("${COMPREPLY[@]#"${words[-1]%"$2"}"}")
  fi
}
complete -F _quantjit quantjit
