"""clang-tidy finds the same faults with own_code.cpp as without it. `tools/dev lint` runs this."""

import os
import re
import subprocess
from pathlib import Path

CONFIG = Path(__file__).parents[2] / ".clang-tidy"

HEADER = """
#include <string>
int defined_here() { return 1; }  // misc-definitions-in-headers
inline bool is_blank(const std::string& text) { return text.size() == 0; }  // readability-container-size-empty
"""

SOURCE = """
#include <stdlib.h>  // modernize-deprecated-headers
#include <stdexcept>
#include <utility>
#include "planted.hpp"
namespace ours {
class runtime_error;  // bugprone-forward-declaration-namespace
using std::pair;  // misc-unused-using-decls
template <class T> struct Box { T value; };
}
extern "C" int abs(int) noexcept;  // readability-redundant-declaration
template <class T> struct std::hash<ours::Box<T>> {
  double operator()(const ours::Box<T>& box) const { return 1.0 * (box.value / 2); }  // bugprone-integer-division
};
bool copied(std::string text) { return is_blank(text); }  // performance-unnecessary-value-param
bool compared(bool flag) { return flag == true; }  // readability-simplify-boolean-expr
std::string moved(std::string text) {
  std::string taken = std::move(text);
  return taken + text + std::to_string(std::hash<ours::Box<int>>{}({}));  // bugprone-use-after-move
}
void changed_in_a_system_header(std::string text, std::string& out) { out = std::exchange(text, ""); }
"""


def findings(source: Path, *options: str) -> set[tuple[str, int, str]]:
    command = ["clang-tidy-19", f"--config-file={CONFIG}", *options, str(source), "--", "-std=c++20"]
    report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    found = re.findall(r"^\S*/(\S+):(\d+):\d+: error: .* \[([\w-]+)", report, re.MULTILINE)
    return {(name, int(line), check) for name, line, check in found}


def test_planted_faults_are_found(tmp_path: Path) -> None:
    (folder := tmp_path / "runtime").mkdir()
    planted = set()
    for name, text in {"planted.hpp": HEADER, "planted.cpp": SOURCE}.items():
        (folder / name).write_text(text)
        planted |= {(name, n, line.split("// ")[1]) for n, line in enumerate(text.split("\n"), 1) if "// " in line}
    plugin = [f"--load={os.environ['QUANTJIT_TIDY_PLUGIN']}", "--checks=quantjit-own-code"]
    found = findings(folder / "planted.cpp", *plugin)
    assert found >= planted
    assert found == findings(folder / "planted.cpp")
