#compdef quantjit
# Completes quantjit in zsh, by asking it.
_quantjit() {
  local -a line=("${(@Q)words[1,CURRENT-1]}") offers
  line=("${(@)line/#\~\//$HOME/}")
  offers=(${(f)"$("$line[1]" __complete "${(@)line[2,-1]}" "$PREFIX" 2>/dev/null)"})
  if (($? == 3)); then
    compset -P '--[^=]#='
    _files
  else
    offers=("${(@)offers//:/\\:}")
    offers=("${(@)offers/$'\t'/:}")
    _describe quantjit offers -M 'm:{a-zA-Z}={A-Za-z}'
  fi
}

# From a folder of fpath this file is the function's body. Otherwise it was sourced.
if [[ $funcstack[1] == _quantjit ]]; then _quantjit "$@"; else compdef _quantjit quantjit; fi
