# Writes OUTPUT, a C++ file that defines embedded_headers() with the text of each of HEADERS.
set(entries "")
foreach(header IN LISTS HEADERS)
  get_filename_component(name ${header} NAME)
  file(READ ${header} text)
  string(APPEND entries "{\"${name}\", R\"qj_header(${text})qj_header\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"templates/embedded.hpp\"
std::span<const qj::EmbeddedHeader> qj::embedded_headers() {
static constexpr EmbeddedHeader kHeaders[] = {\n${entries}};
return kHeaders;
}\n")
