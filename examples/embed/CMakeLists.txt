cmake_minimum_required(VERSION 3.16)
project(embed LANGUAGES CXX)

find_package(minilm CONFIG REQUIRED)

add_executable(embed embed.cpp)
target_compile_features(embed PRIVATE cxx_std_17)
target_link_libraries(embed PRIVATE minilm::minilm)
