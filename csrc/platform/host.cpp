#include "platform/host.h"

torchq::cpu::Host torchq::cpu::host;
