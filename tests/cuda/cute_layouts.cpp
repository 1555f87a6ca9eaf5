// Prints CuTe's own answers, one table to a line, for test_emulator_layouts.py.
#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/mma_atom.hpp>

using namespace cute;

// For each thread and value, the element's index in column-major order.
template <class Layout>
void print_fragments(const char* name, Layout layout) {
  printf("%s", name);
  for (int thread = 0; thread < size<0>(layout); ++thread) {
    for (int value = 0; value < size<1>(layout); ++value) printf(" %d", int(layout(thread, value)));
  }
  printf("\n");
}

template <class Operation>
void print_mma(const char* a, const char* b, const char* c) {
  using Traits = MMA_Traits<Operation>;
  print_fragments(a, typename Traits::ALayout{});
  print_fragments(b, typename Traits::BLayout{});
  print_fragments(c, typename Traits::CLayout{});
}

// Where each byte of 128 rows lies.
template <int RowBytes, class Atom>
void print_swizzle(Atom atom) {
  alignas(1024) static int8_t memory[128 * RowBytes];
  auto tile = make_tensor(make_smem_ptr(memory), tile_to_shape(atom, Shape<_128, Int<RowBytes>>{}));
  printf("swizzle%d", RowBytes);
  for (int row = 0; row < 128; ++row) {
    for (int byte = 0; byte < RowBytes; ++byte) printf(" %d", int(&tile(row, byte) - memory));
  }
  auto operand = local_tile(tile, Shape<_64, _32>{}, make_coord(0, 0));
  const uint64_t descriptor = GMMA::make_gmma_desc<GMMA::Major::K>(operand).desc_;
  printf("\ndescriptor%d %llu\n", RowBytes, static_cast<unsigned long long>(descriptor >> 16));
}

int main() {
  print_mma<SM80_16x8x32_S32U8S8S32_TN>("a16", "b16", "c16");
  print_mma<SM75_8x8x16_S32S8S8S32_TN>("a8", "b8", "c8");
  print_fragments("wgmma", GMMA::CLayout_64xN<64>{});
  print_fragments("ldmatrix", Copy_Traits<SM75_U32x4_LDSM_N>::DstLayout{});
  print_fragments("transposed", Copy_Traits<SM75_U16x8_LDSM_T>::DstLayout{});
  print_swizzle<32>(GMMA::Layout_K_SW32_Atom<int8_t>{});
  print_swizzle<64>(GMMA::Layout_K_SW64_Atom<int8_t>{});
  print_swizzle<128>(GMMA::Layout_K_SW128_Atom<int8_t>{});
}
