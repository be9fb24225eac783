"""Running a float16 or bfloat16 graph on a CPU as a device runs it."""
