// Reads an .f32bin file of task=gguf_extract.
#pragma once

#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Matrix {
    int64_t rows = 0, cols = 0;
    std::vector<float> values;  // values[row * cols + col]
};

// For a little-endian machine.
inline Matrix read_f32bin(const std::string& path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    const int64_t bytes = int64_t(file.tellg()) - 16;
    Matrix m;
    file.seekg(0).read(reinterpret_cast<char*>(&m.rows), 8).read(reinterpret_cast<char*>(&m.cols), 8);
    if (!file || m.rows < 0 || m.cols < 0 || 4.0 * m.rows * m.cols != bytes)
        throw std::runtime_error(path + " is missing, cut off or not an f32bin file");
    m.values.resize(bytes / 4);
    if (!file.read(reinterpret_cast<char*>(m.values.data()), bytes))
        throw std::runtime_error("cannot read " + path);
    return m;
}
