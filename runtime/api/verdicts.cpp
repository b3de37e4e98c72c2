// The C API's verdicts on the families that must pass `quantjit check` before they are chosen.
#include "runtime/api/boundary.hpp"
#include "runtime/api/handles.hpp"

using namespace qj;
using namespace qj::api;

qj_status qj_family_verdict(qj_device* device, const char* family, qj_verdict* verdict) {
  return guard([&] {
    qj_verdict& found = result(verdict, "verdict");
    found = given(device, "device").device->verdict(&given(family, "family"));
  });
}

qj_status qj_record_verdict(qj_device* device, const char* family, qj_verdict verdict) {
  return guard([&] {
    Device& own = *given(device, "device").device;
    require_range(static_cast<int>(verdict), QJ_PASSED, QJ_FAILED, "verdict");
    require(own.verdict(&given(family, "family")) != QJ_NO_CHECK, "{} has no family \"{}\" that needs a check",
            own.info().name, family);
    own.record_verdict(family, verdict == QJ_PASSED);
  });
}
