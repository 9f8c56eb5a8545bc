// What a launcher asks of a device, or of the emulator.
#pragma once

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes;  // the same in every launch of a kernel
};
