# Stands in for the project, so that a wheel is made of a finished build with nothing compiled again.
cmake_minimum_required(VERSION 3.22)
project(quantjit_prebuilt NONE)
install(SCRIPT ${QUANTJIT_BUILD}/cmake_install.cmake)
