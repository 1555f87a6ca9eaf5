// A network's first layer: converting the input, a convolution over at most four channels, and
// perhaps a max pool, as one kernel.
//
// A block converts a patch of the input into shared memory, a pixel to a word. A word is what a
// thread gives the tensor core, so windows are read where they lie, four taps of a row at a time.
#pragma once

#include "launch.cuh"
#include "loaders.cuh"

// A window's size and strides.
template <int Height, int Width, int StrideY, int StrideX>
struct FixedWindow {
  static constexpr int HEIGHT = Height, WIDTH = Width, STRIDE_Y = StrideY, STRIDE_X = StrideX;
};

// The largest of several runs of 8-bit values.
template <class T, int N>
struct LargestBytes {
  static constexpr u32 LOWEST = is_signed<T> ? 0x80808080 : 0;
  u32 odd[N / 4], even[N / 4];

  GQ_DEVICE LargestBytes() {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) odd[i] = even[i] = LOWEST;
  }

  // Hopper compares 16-bit halves in one instruction; the high byte of each decides.
  GQ_DEVICE void take(const Run<T, N>& run) {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const u32 word = run.words[i];
      if (__CUDA_ARCH__ >= 900) {
        odd[i] = is_signed<T> ? __vmaxs2(odd[i], word) : __vmaxu2(odd[i], word);
        even[i] = is_signed<T> ? __vmaxs2(even[i], word << 8) : __vmaxu2(even[i], word << 8);
      } else {
        odd[i] = is_signed<T> ? __vmaxs4(odd[i], word) : __vmaxu4(odd[i], word);
      }
    }
  }

  GQ_DEVICE T operator[](int e) const {
    if (__CUDA_ARCH__ >= 900 && e % 2 == 0) return T(even[e / 4] >> (e % 4 + 1) * 8);
    return T(odd[e / 4] >> e % 4 * 8);
  }
};

// The convolution's results go straight to memory.
struct NoPool {
  using Window = FixedWindow<1, 1, 1, 1>;
  static constexpr bool POOLS = false;
  Extent before;
};

// They go to shared memory, Columns bytes a pixel, and are pooled from there.
template <class T, class PoolWindow, class Epilogue>
struct MaxPool {
  using Window = PoolWindow;
  using Largest = LargestBytes<T, Epilogue::RUN>;
  static constexpr bool POOLS = true;
  Extent before, size;
  Epilogue epilogue;

  template <int Tall, int Wide, int Columns, int Threads>
  GQ_DEVICE void run(const u8* results, i32 image, Extent corner, i32 first_channel) const {
    constexpr int RUN = Epilogue::RUN, RUNS = Columns / RUN;
    constexpr int PITCH = (Wide - 1) * Window::STRIDE_X + Window::WIDTH;
    const ImageTile<Tall, Wide> tile{corner, size, image * size.y * size.x};
#pragma unroll 1
    for (u32 item = threadIdx.x; item < Tall * Wide * RUNS; item += Threads) {
      const u32 pixel = item / RUNS, channel = item % RUNS * RUN;
      const u32 first = pixel / Wide * Window::STRIDE_Y * PITCH + pixel % Wide * Window::STRIDE_X;
      Largest largest;
#pragma unroll
      for (int tap = 0; tap < Window::HEIGHT * Window::WIDTH; ++tap) {
        const u32 place = first + tap / Window::WIDTH * PITCH + tap % Window::WIDTH;
        Run<T, RUN> run;
        run.template read<RUN>(0, results + place * Columns + channel);
        largest.take(run);
      }
      T values[RUN];
#pragma unroll
      for (int e = 0; e < RUN; ++e) values[e] = largest[e];
      finish_run(epilogue, epilogue.cursor(0, tile(pixel), first_channel + channel), values);
    }
  }
};

// A block makes Tall x Wide final pixels of Columns channels at a time, and keeps its weights.
template <class Pixel, int Channels, class Window, int Tall, int Wide, int Columns, int Pitch,
          class Convert, class Epilogue, class Pool>
struct Stem {
  static constexpr int THREADS = 128, MOST_IN_FLIGHT = 12;
  static constexpr int CONV_TALL = (Tall - 1) * Pool::Window::STRIDE_Y + Pool::Window::HEIGHT;
  static constexpr int CONV_WIDE = (Wide - 1) * Pool::Window::STRIDE_X + Pool::Window::WIDTH;
  static constexpr int ROW_QUADS = (Window::WIDTH + 3) / 4, QUADS = Window::HEIGHT * ROW_QUADS;
  static constexpr int PATCH_TALL = (CONV_TALL - 1) * Window::STRIDE_Y + Window::HEIGHT;
  static constexpr int PATCH_WIDE = (CONV_WIDE - 1) * Window::STRIDE_X + 4 * ROW_QUADS;
  static constexpr int CONV_PIXELS = CONV_TALL * CONV_WIDE, PATCH_PIXELS = PATCH_TALL * PATCH_WIDE;
  using Sums = WarpSums<32, Columns>;
  using ConvTile = ImageTile<CONV_TALL, CONV_WIDE>;

  Upcoming upcoming;
  Convert convert;
  Weights weights;
  Epilogue epilogue;
  Pool pool;
  Geometry geometry;
  Divisor tiles_across, tiles_down;
  i32 tiles;
  u32 fill;

  GQ_DEVICE void run() const {
    u8* panel = ptx::shared_memory();
    u8* results = panel + Columns * Pitch;
    u32* patch = reinterpret_cast<u32*>(results + Pool::POOLS * CONV_PIXELS * Columns);
    const i32 left = blockIdx.y * Columns;
    Loader<Weights, Columns, Pitch, THREADS, Epilogue::RUN>(weights, 0, left).load(panel, 0);
    ptx::cp_async_commit();
    await_inputs(upcoming);

#pragma unroll 1
    for (i32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      i32 image = upcoming.ordered(tile, tiles);
      const i32 x = tiles_across.take(image) * Wide, y = tiles_down.take(image) * Tall;
      const Extent corner{y * Pool::Window::STRIDE_Y - pool.before.y,
                          x * Pool::Window::STRIDE_X - pool.before.x};
      const Extent size{geometry.output_height.value, geometry.output_width.value};
      fill_patch(patch, image, corner);
      ptx::cp_async_wait<0>();
      ptx::sync_block();
#pragma unroll 1
      for (int top = threadIdx.x / 32 * Sums::ROWS; top < CONV_PIXELS; top += THREADS) {
        finish(convolve(patch, panel, top), {corner, size, image * size.y * size.x}, top, results);
      }
      ptx::sync_block();
      if constexpr (Pool::POOLS) {
        pool.template run<Tall, Wide, Columns, THREADS>(results, image, {y, x}, left);
      }
    }
  }

  GQ_DEVICE void fill_patch(u32* patch, i32 image, Extent corner) const {
    constexpr int PASSES = (PATCH_PIXELS + THREADS - 1) / THREADS;
    constexpr int BATCH = PASSES < MOST_IN_FLIGHT ? PASSES : MOST_IN_FLIGHT;
    const ImageTile<PATCH_TALL, PATCH_WIDE> tile{{corner.y * Window::STRIDE_Y - geometry.before.y,
                                                  corner.x * Window::STRIDE_X - geometry.before.x},
                                                 geometry.image,
                                                 0};
    const auto cursor = [&](u32 index) {
      auto at = convert.cursor(image, tile(index), 0);
      at.columns = Channels;
      return at;
    };
    const auto columns = convert.load_columns(cursor(0));
#pragma unroll 1
    for (u32 first = threadIdx.x; first < PATCH_PIXELS; first += BATCH * THREADS) {
      typename Convert::Elements elements[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        elements[i] = convert.load_elements(cursor(first + i * THREADS));
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u32 index = first + i * THREADS;
        const u32 word = convert.compute(columns, elements[i], nullptr).passed().words[0];
        if (index < PATCH_PIXELS) patch[index] = tile(index) == NOWHERE ? fill : word;
      }
    }
  }

  GQ_DEVICE static Sums convolve(const u32* patch, const u8* panel, int top) {
    const u32* windows[Sums::OWN_ROWS];
#pragma unroll
    for (int i = 0; i < Sums::OWN_ROWS; ++i) {
      const u32 pixel = min(top + Sums::row(i), CONV_PIXELS - 1);
      windows[i] = patch + pixel / CONV_WIDE * Window::STRIDE_Y * PATCH_WIDE +
                   pixel % CONV_WIDE * Window::STRIDE_X + lane_index() % 4;
    }
    Sums sums;
#pragma unroll
    for (int step = 0; step < (QUADS + 1) / 2; ++step) {
      typename Sums::Left a;
      typename Sums::Right b;
#pragma unroll
      for (int i = 0; i < 2 * Sums::OWN_ROWS; ++i) {
        const int row = i / 2, quad = 2 * step + i % 2;
        const int tap = quad / ROW_QUADS * PATCH_WIDE + quad % ROW_QUADS * 4;
        a.words[row / 2][row % 2 + i % 2 * 2] = quad < QUADS ? windows[row][tap] : 0;
      }
      b.template load_right<Pitch>(panel, 0, step * MMA_DEPTH);
      sums.template multiply<Pixel, i8>(a, b);
    }
    return sums;
  }

  GQ_DEVICE void finish(const Sums& sums, const ConvTile& tile, int top, u8* results) const {
    PlacedEpilogue<Sums, Epilogue, ConvTile> finisher(epilogue, 0, top, blockIdx.y * Columns, tile);
    finisher.preload_columns();
    finisher.preload_elements();
    if constexpr (Pool::POOLS) {
      finisher.finish(sums, [&](int row, int column, const typename Epilogue::Cursor& at,
                                const typename Epilogue::Results& values) {
        auto run = values.passed();
#pragma unroll
        for (u32& word : run.words) word = at.inside ? word : Pool::Largest::LOWEST;
        u8* target = results + row * Columns + column % Columns;
        if (row < CONV_PIXELS) run.template write<Epilogue::RUN>(0, target);
      });
    } else {
      finisher.finish(sums);
    }
  }
};
