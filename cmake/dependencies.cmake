# Outside libraries. All are linked statically or used as headers, so the one shared library clashes with nothing.
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
