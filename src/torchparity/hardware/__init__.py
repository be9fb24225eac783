"""The devices and the processor that a check runs on."""
