// The Python classes for matrices. Each extends a kernel's struct of raw pointers with the NumPy
// arrays that keep those pointers valid.
#pragma once

#include <string>

#include "bindings/arrays.h"
#include "kernels/layouts/narrow.h"
#include "kernels/layouts/quantise.h"
#include "kernels/matmul/squeezed.h"

namespace STOKER_MODULE {

// Python describes the layout (`scale`, `reorder`, `rotate`), asks for `bytes`, gives the matrix
// that much memory (`place`), and then fills it. Or it has the matrix `adopt` what another filled.
struct PackedMatrix : Matrix {
  List<uint8_t> memory = {};
  List<const uint8_t> adopted = {};
  Ids order_array = {};
  Floats input_scales = {}, output_scales = {};

  void scale(int group, ScaleDtype scale_dtype, bool has_zeros, bool has_minimums, int super_group,
             ScaleDtype super_dtype, bool integer) {
    const bool is_integer = dtype >= Dtype::kInt8 && dtype <= Dtype::kInt2;
    require(group > 0 && group % 8 == 0 && super_group >= 0 && super_group % group == 0,
            "an unsupported size of group");
    require(is_integer ? !(has_zeros && has_minimums) : !has_zeros && !has_minimums,
            "only integer levels have zero points or minimums, and never both");
    scaling = {group, scale_dtype, has_zeros, has_minimums, super_group, super_dtype, integer};
  }

  void read_in_one_stream(bool bypasses_l3) { reading = {true, bypasses_l3}; }

  void reorder(Ids inputs_in_order) {
    require(int(inputs_in_order.size()) == inputs);
    order_array = inputs_in_order;
    order = order_array.data();
  }

  void rotate(int bits, Codebook codebook, Floats before, Floats after, int skipped, bool integer) {
    require(bits >= 1 && bits <= 8 && !gated, "an unsupported trellis");
    require(int(before.size()) >= inputs && int(after.size()) >= skipped + outputs);
    input_scales = before;
    output_scales = after;
    trellis = {bits, codebook, before.data(), after.data(), skipped};
    scaling.integer = integer;
  }

  // Gives the matrix its memory. Bytes that will be padding must already be zero.
  void place(List<uint8_t> bytes_to_use) {
    require(bytes_to_use.size() >= bytes(), "too little memory for the matrix");
    memory = bytes_to_use;
    data = memory.data();
  }

  void check_rows(int first_row, int rows) const {
    require(memory.is_valid() && !squeeze, "the matrix cannot be filled now");
    require(first_row >= 0 && first_row < outputs << gated && first_row % outputs + rows <= outputs,
            "rows outside the matrix");
  }

  // Packs rows of floats, and quantises them if the matrix holds integers. It takes the fields of
  // `Floats` in stoker/ops/rows.py.
  void fill(Pool& pool, int first_row, DenseTable<const uint8_t> source, Dtype source_dtype,
            std::optional<Floats> importance, std::optional<Floats> peaks) const {
    const int rows = min_rows(source);
    check_rows(first_row, rows);
    require(is_plain(source_dtype) && width(source) == inputs * element_bytes(source_dtype));
    if (is_plain(dtype)) {
      return pack_plain(pool, *this, first_row, rows, source.data(), source_dtype);
    }
    require(can_round_to(*this), "floats cannot be rounded to this layout");
    require(!importance || int(importance->size()) == inputs);
    require(!peaks || int(peaks->size()) == rows);
    quantise(pool, *this, first_row, rows,
             {source.data(), source_dtype, importance ? importance->data() : nullptr,
              peaks ? peaks->data() : nullptr});
  }

  // Takes the fields of `Levels` in stoker/ops/rows.py.
  void fill_levels(Pool& pool, int first_row, List<const uint8_t> source,
                   List<const int64_t> row_bits, List<const int64_t> input_bits, bool is_signed,
                   In scales, std::optional<Table<const uint8_t>> zeros,
                   std::optional<List<const int64_t>> high_bits, std::optional<In> minimums,
                   std::optional<In> super_scales, std::optional<In> super_minimums) const {
    const int rows = int(row_bits.size());
    check_rows(first_row, rows);
    const bool has_upper_part = !std::has_single_bit(unsigned(level_bits(dtype)));
    require(scaling.group && rows && high_bits.has_value() == has_upper_part,
            "levels of another layout");
    auto last = [](auto bits) { return *std::max_element(bits.data(), bits.data() + bits.size()); };
    for (const auto& bits : {input_bits, high_bits.value_or(input_bits)}) {
      require(int(bits.size()) == inputs && size_t(last(row_bits) + last(bits)) < 8 * source.size(),
              "levels outside the source");
    }
    // Returns a table that has a number for each `group` inputs, or nothing if `group` is 0.
    auto numbers = [&](const auto& table, int group) {
      require(
          !group || (table && min_rows(*table) == rows && width(*table) == ceil_div(inputs, group)),
          "scales of the wrong shape");
      return view(group ? table : std::nullopt);
    };
    const Levels levels{
        .data = {source.data(), source.size()},
        .row_bits = row_bits.data(),
        .input_bits = input_bits.data(),
        .high_bits = high_bits ? high_bits->data() : nullptr,
        .flip = uint8_t(is_signed << 7),
        .scales = numbers(std::optional(scales), scaling.group),
        .minimums = numbers(minimums, scaling.has_minimums * scaling.group),
        .super_scales = numbers(super_scales, scaling.super_group),
        .super_minimums = numbers(super_minimums, scaling.has_minimums * scaling.super_group),
        .zeros = numbers(zeros, scaling.has_zeros * scaling.group)};
    pack_levels(pool, *this, first_row, rows, levels);
  }

  void fill_trellis(Pool& pool, DenseTable<const uint8_t> source, int first_panel) const {
    check_rows(0, outputs);
    require(trellis.bits && min_rows(source) == steps() && first_panel >= 0 &&
            first_panel + panels() <= width(source) / step_bytes());
    pack_trellis(pool, *this, source.data(), width(source) / step_bytes(), first_panel);
  }

  // Compresses a plain bfloat16 matrix into `smaller`, which is three quarters of its size (see
  // simd/squeeze.h). Returns false, and changes nothing, if the weights do not compress.
  bool squeeze_into(Pool& pool, List<uint8_t> smaller, bool is_one_stream) {
    require(dtype == Dtype::kBfloat16 && !squeeze, "only plain bfloat16 squeezes");
    if (is_narrow(*this)) {
      return false;
    }
    require(smaller.size() >= bytes() / 4 * 3, "too little memory for the matrix");
    squeeze = STOKER_MODULE::squeeze(pool, smaller.data(), *this, is_one_stream);
    if (squeeze) {
      place(smaller);
    }
    return bool(squeeze);
  }

  // Returns all that a squeezed matrix keeps beside its blocks: a byte for `is_one_stream`, the
  // windows, and then the outliers. Any other matrix gives no bytes.
  nb::bytes squeeze_tables() const {
    std::string tables;
    if (squeeze) {
      tables += char(squeeze->is_one_stream);
      tables.append(reinterpret_cast<const char*>(squeeze->windows.data()),
                    squeeze->windows.size() * sizeof(Window));
      tables.append(reinterpret_cast<const char*>(squeeze->outliers.data()),
                    squeeze->outliers.size() * sizeof(Outlier));
    }
    return nb::bytes(tables.data(), tables.size());
  }

  // Gives the matrix the bytes and the `squeeze_tables` of one that was described alike and then
  // filled. The bytes may be read-only, so the matrix cannot be filled.
  void adopt(List<const uint8_t> filled, nb::bytes tables) {
    if (tables.size()) {
      const size_t first_outlier = 1 + panels() * sizeof(Window);
      require(dtype == Dtype::kBfloat16 && tables.size() >= first_outlier, "wrong squeeze tables");
      auto restored = std::make_shared<Squeeze>();
      restored->is_one_stream = tables.c_str()[0];
      restored->windows.resize(panels());
      restored->outliers.resize((tables.size() - first_outlier) / sizeof(Outlier));
      std::copy_n(tables.c_str() + 1, first_outlier - 1,
                  reinterpret_cast<char*>(restored->windows.data()));
      std::copy_n(tables.c_str() + first_outlier, restored->outliers.size() * sizeof(Outlier),
                  reinterpret_cast<char*>(restored->outliers.data()));
      const Window last = restored->windows.back();
      require(last.first + last.count == restored->outliers.size(), "wrong squeeze tables");
      squeeze = restored;
    }
    require(filled.size() >= bytes(), "too little memory for the matrix");
    adopted = filled;
    data = const_cast<uint8_t*>(filled.data());
  }
};

struct PackedWeights : Weights {
  std::vector<PackedMatrix> owners = {};

  void add(int expert, const PackedMatrix& matrix, int column, Role role) {
    require(matrix.data && matrix.inputs == inputs && column + matrix.outputs <= outputs);
    require(gated == (matrix.gated || role != Role::kWhole), "only a gated matrix has halves");
    experts.at(expert).push_back({matrix, column, role});
    owners.push_back(matrix);
  }
};

inline void bind_matrices(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("bfloat16", Dtype::kBfloat16)
      .value("float16", Dtype::kFloat16)
      .value("float8", Dtype::kFloat8)
      .value("int8", Dtype::kInt8)
      .value("int6", Dtype::kInt6)
      .value("int5", Dtype::kInt5)
      .value("int4", Dtype::kInt4)
      .value("int3", Dtype::kInt3)
      .value("int2", Dtype::kInt2)
      .value("fp4", Dtype::kFp4)
      .value("iq4", Dtype::kIq4)
      .value("trellis", Dtype::kTrellis);
  nb::enum_<ScaleDtype>(module, "ScaleDtype")
      .value("float32", ScaleDtype::kFloat32)
      .value("bfloat16", ScaleDtype::kBfloat16)
      .value("float16", ScaleDtype::kFloat16)
      .value("int8", ScaleDtype::kInt8)
      .value("e4m3", ScaleDtype::kE4m3)
      .value("e8m0", ScaleDtype::kE8m0);
  nb::enum_<Codebook>(module, "Codebook")
      .value("3inst", Codebook::k3inst)
      .value("mcg", Codebook::kMcg)
      .value("mul1", Codebook::kMul1);
  nb::enum_<Role>(module, "Role")
      .value("whole", Role::kWhole)
      .value("gate", Role::kGate)
      .value("up", Role::kUp);
  nb::class_<PackedMatrix>(module, "Matrix")
      .def("__init__",
           [](PackedMatrix* self, Dtype dtype, int outputs, int inputs, bool gated) {
             new (self) PackedMatrix{{nullptr, dtype, outputs, inputs, gated}};
           })
      .def_prop_ro("bytes", [](const PackedMatrix& matrix) { return matrix.bytes(); })
      .def("scale", &PackedMatrix::scale)
      .def("read_in_one_stream", &PackedMatrix::read_in_one_stream)
      .def("reorder", &PackedMatrix::reorder)
      .def("rotate", &PackedMatrix::rotate)
      .def("place", &PackedMatrix::place)
      .def("fill", &PackedMatrix::fill)
      .def("fill_levels", &PackedMatrix::fill_levels)
      .def("fill_trellis", &PackedMatrix::fill_trellis)
      .def("squeeze_into", &PackedMatrix::squeeze_into)
      .def("squeeze_tables", &PackedMatrix::squeeze_tables)
      .def("adopt", &PackedMatrix::adopt);
  nb::class_<PackedWeights>(module, "Weights")
      .def("__init__",
           [](PackedWeights* self, int outputs, int inputs, int experts, bool gated) {
             new (self) PackedWeights{{outputs, inputs, gated, {}}};
             self->experts.resize(experts);
           })
      .def("add", &PackedWeights::add);
}

}  // namespace STOKER_MODULE
