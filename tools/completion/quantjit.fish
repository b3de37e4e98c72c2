# Completes quantjit in fish, by asking it.
function __quantjit_offers
    set -l line (commandline -opc | string replace -r '^~/' -- $HOME/)
    set -l typed (commandline -ct)
    $line[1] __complete $line[2..] "$typed" 2>/dev/null
end

complete -c quantjit --no-files --arguments '(__quantjit_offers)'
complete -c quantjit --force-files --condition '__quantjit_offers >/dev/null; test $status = 3'
