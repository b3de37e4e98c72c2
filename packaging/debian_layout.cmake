# Moves the staged files that Debian keeps in places of its own.
set(share ${CPACK_TEMPORARY_DIRECTORY}/usr/share)
file(RENAME ${share}/zsh/site-functions ${share}/zsh/vendor-completions)

file(READ ${share}/doc/quantjit/NOTICE notice)
file(RENAME ${share}/doc/quantjit/LICENSE ${share}/doc/quantjit/copyright)
file(APPEND ${share}/doc/quantjit/copyright "\n${notice}")
file(REMOVE ${share}/doc/quantjit/NOTICE)
