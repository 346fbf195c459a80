#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "layers/integer_module.h"
#include "layers/loader.h"

namespace quire {

// The matrices of one product, read from the checkpoint and brought to one format. Views the checkpoint where it can.
class Matrices {
 public:
  // With `experts`, the matrices of each are added in turn.
  Matrices(Loader& loader, int64_t inputs, int experts = 0) : loader_(loader), inputs_(inputs), experts_(experts) {}
  Matrices(const Matrices&) = delete;

  // Takes the tensors of `module`. It holds a matrix for each of `outputs`: several if they are fused on disk.
  void add(const std::string& module, QuantScheme scheme, const std::vector<int64_t>& outputs, bool bias);

  // Takes one unquantized tensor that has `outputs` rows for each expert.
  void add_stack(const std::string& name, int64_t outputs);

  // Gives all of them the one format that holds each exactly, which may be the model's type, and describes it.
  LayerDesc unify();

  // Converts all of them to the model's type.
  void dequantize();

  WeightShard shard() const { return parts_; }
  bool dequantized() const { return dequantized_; }

 private:
  Tensor take_fp8(const std::string& name, const Shape& shape, float& scale_factor);
  void add_integers(const std::string& module, const QuantScheme& scheme, const std::vector<int64_t>& outputs,
                    bool bias);
  int64_t outputs() const;  // of one expert
  bool integers_fuse() const;
  void dequantize(WeightPart& part, QuantScheme::Weights weights);
  void dequantize(WeightPart& part, const IntegerModule& module);

  Loader& loader_;
  int64_t inputs_;
  int experts_;
  std::vector<WeightPart> parts_;
  std::vector<QuantScheme> schemes_;   // of each part
  std::list<IntegerModule> integers_;  // of each part that has them
  float input_scale_ = 0;              // the largest static one
  bool dequantized_ = false;
  std::vector<std::vector<uint8_t>> converted_;  // what parts view instead of the checkpoint
};

}  // namespace quire
