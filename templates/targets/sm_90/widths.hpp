// The operand lists of wgmma. PTX names every accumulator register, so each width has its own text.
#pragma once

// The placeholders and the operands for n tiles of eight columns.
#define WS_NAMES1 "%0, %1, %2, %3"
#define WS_NAMES2 WS_NAMES1 ", %4, %5, %6, %7"
#define WS_NAMES3 WS_NAMES2 ", %8, %9, %10, %11"
#define WS_NAMES4 WS_NAMES3 ", %12, %13, %14, %15"
#define WS_NAMES5 WS_NAMES4 ", %16, %17, %18, %19"
#define WS_NAMES6 WS_NAMES5 ", %20, %21, %22, %23"
#define WS_NAMES7 WS_NAMES6 ", %24, %25, %26, %27"
#define WS_NAMES8 WS_NAMES7 ", %28, %29, %30, %31"
#define WS_NAMES9 WS_NAMES8 ", %32, %33, %34, %35"
#define WS_NAMES10 WS_NAMES9 ", %36, %37, %38, %39"
#define WS_NAMES11 WS_NAMES10 ", %40, %41, %42, %43"
#define WS_NAMES12 WS_NAMES11 ", %44, %45, %46, %47"
#define WS_NAMES13 WS_NAMES12 ", %48, %49, %50, %51"
#define WS_NAMES14 WS_NAMES13 ", %52, %53, %54, %55"
#define WS_NAMES15 WS_NAMES14 ", %56, %57, %58, %59"
#define WS_NAMES16 WS_NAMES15 ", %60, %61, %62, %63"
#define WS_NAMES17 WS_NAMES16 ", %64, %65, %66, %67"
#define WS_NAMES18 WS_NAMES17 ", %68, %69, %70, %71"
#define WS_NAMES19 WS_NAMES18 ", %72, %73, %74, %75"
#define WS_NAMES20 WS_NAMES19 ", %76, %77, %78, %79"
#define WS_NAMES21 WS_NAMES20 ", %80, %81, %82, %83"
#define WS_NAMES22 WS_NAMES21 ", %84, %85, %86, %87"
#define WS_NAMES23 WS_NAMES22 ", %88, %89, %90, %91"
#define WS_NAMES24 WS_NAMES23 ", %92, %93, %94, %95"
#define WS_NAMES25 WS_NAMES24 ", %96, %97, %98, %99"
#define WS_NAMES26 WS_NAMES25 ", %100, %101, %102, %103"
#define WS_NAMES27 WS_NAMES26 ", %104, %105, %106, %107"
#define WS_NAMES28 WS_NAMES27 ", %108, %109, %110, %111"
#define WS_NAMES29 WS_NAMES28 ", %112, %113, %114, %115"
#define WS_NAMES30 WS_NAMES29 ", %116, %117, %118, %119"
#define WS_NAMES31 WS_NAMES30 ", %120, %121, %122, %123"
#define WS_NAMES32 WS_NAMES31 ", %124, %125, %126, %127"
#define WS_TILE(n) \
  "+f"(accumulators[n].x), "+f"(accumulators[n].y), "+f"(accumulators[n].z), "+f"(accumulators[n].w)
#define WS_SUMS1 WS_TILE(0)
#define WS_SUMS2 WS_SUMS1, WS_TILE(1)
#define WS_SUMS3 WS_SUMS2, WS_TILE(2)
#define WS_SUMS4 WS_SUMS3, WS_TILE(3)
#define WS_SUMS5 WS_SUMS4, WS_TILE(4)
#define WS_SUMS6 WS_SUMS5, WS_TILE(5)
#define WS_SUMS7 WS_SUMS6, WS_TILE(6)
#define WS_SUMS8 WS_SUMS7, WS_TILE(7)
#define WS_SUMS9 WS_SUMS8, WS_TILE(8)
#define WS_SUMS10 WS_SUMS9, WS_TILE(9)
#define WS_SUMS11 WS_SUMS10, WS_TILE(10)
#define WS_SUMS12 WS_SUMS11, WS_TILE(11)
#define WS_SUMS13 WS_SUMS12, WS_TILE(12)
#define WS_SUMS14 WS_SUMS13, WS_TILE(13)
#define WS_SUMS15 WS_SUMS14, WS_TILE(14)
#define WS_SUMS16 WS_SUMS15, WS_TILE(15)
#define WS_SUMS17 WS_SUMS16, WS_TILE(16)
#define WS_SUMS18 WS_SUMS17, WS_TILE(17)
#define WS_SUMS19 WS_SUMS18, WS_TILE(18)
#define WS_SUMS20 WS_SUMS19, WS_TILE(19)
#define WS_SUMS21 WS_SUMS20, WS_TILE(20)
#define WS_SUMS22 WS_SUMS21, WS_TILE(21)
#define WS_SUMS23 WS_SUMS22, WS_TILE(22)
#define WS_SUMS24 WS_SUMS23, WS_TILE(23)
#define WS_SUMS25 WS_SUMS24, WS_TILE(24)
#define WS_SUMS26 WS_SUMS25, WS_TILE(25)
#define WS_SUMS27 WS_SUMS26, WS_TILE(26)
#define WS_SUMS28 WS_SUMS27, WS_TILE(27)
#define WS_SUMS29 WS_SUMS28, WS_TILE(28)
#define WS_SUMS30 WS_SUMS29, WS_TILE(29)
#define WS_SUMS31 WS_SUMS30, WS_TILE(30)
#define WS_SUMS32 WS_SUMS31, WS_TILE(31)

// The instruction for `kTaken` tiles, if that is `tiles`, with A in the registers of `a`.
#define WS_WIDTH(tiles, columns, inputs, types, options)                   \
  if constexpr (kTaken == tiles) {                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns types " "    \
                 "{" WS_NAMES##tiles "}, " inputs ", " options ";"         \
                 : WS_SUMS##tiles                                          \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.bits())); \
  }

#define WS_ANY_WIDTH(...)                                      \
  WS_WIDTH(1, 8, "{%4, %5, %6, %7}, %8", __VA_ARGS__)          \
  WS_WIDTH(2, 16, "{%8, %9, %10, %11}, %12", __VA_ARGS__)      \
  WS_WIDTH(3, 24, "{%12, %13, %14, %15}, %16", __VA_ARGS__)    \
  WS_WIDTH(4, 32, "{%16, %17, %18, %19}, %20", __VA_ARGS__)    \
  WS_WIDTH(5, 40, "{%20, %21, %22, %23}, %24", __VA_ARGS__)    \
  WS_WIDTH(6, 48, "{%24, %25, %26, %27}, %28", __VA_ARGS__)    \
  WS_WIDTH(7, 56, "{%28, %29, %30, %31}, %32", __VA_ARGS__)    \
  WS_WIDTH(8, 64, "{%32, %33, %34, %35}, %36", __VA_ARGS__)    \
  WS_WIDTH(9, 72, "{%36, %37, %38, %39}, %40", __VA_ARGS__)    \
  WS_WIDTH(10, 80, "{%40, %41, %42, %43}, %44", __VA_ARGS__)   \
  WS_WIDTH(11, 88, "{%44, %45, %46, %47}, %48", __VA_ARGS__)   \
  WS_WIDTH(12, 96, "{%48, %49, %50, %51}, %52", __VA_ARGS__)   \
  WS_WIDTH(13, 104, "{%52, %53, %54, %55}, %56", __VA_ARGS__)  \
  WS_WIDTH(14, 112, "{%56, %57, %58, %59}, %60", __VA_ARGS__)  \
  WS_WIDTH(15, 120, "{%60, %61, %62, %63}, %64", __VA_ARGS__)  \
  WS_WIDTH(16, 128, "{%64, %65, %66, %67}, %68", __VA_ARGS__)  \
  WS_WIDTH(17, 136, "{%68, %69, %70, %71}, %72", __VA_ARGS__)  \
  WS_WIDTH(18, 144, "{%72, %73, %74, %75}, %76", __VA_ARGS__)  \
  WS_WIDTH(19, 152, "{%76, %77, %78, %79}, %80", __VA_ARGS__)  \
  WS_WIDTH(20, 160, "{%80, %81, %82, %83}, %84", __VA_ARGS__)  \
  WS_WIDTH(22, 176, "{%88, %89, %90, %91}, %92", __VA_ARGS__)  \
  WS_WIDTH(24, 192, "{%96, %97, %98, %99}, %100", __VA_ARGS__) \
  WS_WIDTH(32, 256, "{%128, %129, %130, %131}, %132", __VA_ARGS__)
