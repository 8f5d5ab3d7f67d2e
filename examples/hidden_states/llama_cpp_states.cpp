// Saves llama.cpp's hidden states for `parity layers compare`, as one .npy file for each tensor.
//
//   c++ -std=c++17 llama_cpp_states.cpp -I PREFIX/include -L PREFIX/lib -lllama -lggml -lggml-base -o llama_cpp_states
//   ./llama_cpp_states MODEL.gguf FOLDER ID...
//   parity layers compare ROW FOLDER --map llama_cpp.json --ids ID,... --dtype float16
//
// The dtype is float16 even for a float32 GGUF, because llama.cpp keeps its KV cache in that type.

#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>
#include <string>
#include <vector>

#include "ggml-backend.h"
#include "llama.h"

static bool save(ggml_tensor* tensor, bool ask, void* folder) {
    static const std::set<std::string> wanted = {
        "attn_norm", "ffn_inp", "ffn_norm", "l_out", "result_norm", "result_output"};
    const std::string name = tensor->name;  // such as l_out-3, or l_out-3 (view) for a view of it
    if (ask) return wanted.count(name.substr(0, name.find('-'))) && name.find(' ') == std::string::npos;

    std::vector<char> data(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, data.data(), 0, data.size());
    std::string header = "{'descr': '<f4', 'fortran_order': False, 'shape': (" + std::to_string(ggml_nrows(tensor)) +
                         ", " + std::to_string(tensor->ne[0]) + ")}";
    header.resize(117, ' ');  // with the ten bytes before it and a newline, the header has 128 bytes
    std::ofstream file(*static_cast<std::filesystem::path*>(folder) / (name + ".npy"), std::ios::binary);
    file.write("\x93NUMPY\x01\x00\x76\x00", 10) << header << '\n';
    return file.write(data.data(), data.size()).good();
}

int main(int count, char** arguments) {
    if (count < 4) {
        std::cerr << "usage: llama_cpp_states MODEL.gguf FOLDER ID...\n";
        return 2;
    }
    std::filesystem::path folder = arguments[2];
    std::filesystem::create_directories(folder);
    std::vector<llama_token> ids;
    for (int at = 3; at < count; at++) ids.push_back(std::stoi(arguments[at]));

    ggml_backend_load_all();
    llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = ids.size();  // the whole prompt goes through at once
    settings.n_threads = settings.n_threads_batch = 1;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.cb_eval = save;
    settings.cb_eval_user_data = &folder;
    llama_context* context = model ? llama_init_from_model(model, settings) : nullptr;
    return !context || llama_decode(context, llama_batch_get_one(ids.data(), ids.size())) != 0;
}
