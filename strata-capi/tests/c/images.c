/* Images as files and as pixels. The model's vision encoder is the first argument. */

#include "check.h"

/* Red and green above blue and yellow. */
static const uint8_t PNG[] = {
    0x89, 0x50, 0x4e, 0x47, 0x0d, 0x0a, 0x1a, 0x0a, 0x00, 0x00, 0x00, 0x0d, 0x49, 0x48, 0x44, 0x52, 0x00, 0x00, 0x00,
    0x02, 0x00, 0x00, 0x00, 0x02, 0x08, 0x02, 0x00, 0x00, 0x00, 0xfd, 0xd4, 0x9a, 0x73, 0x00, 0x00, 0x00, 0x14, 0x49,
    0x44, 0x41, 0x54, 0x78, 0xda, 0x63, 0xf8, 0xcf, 0xc0, 0xc0, 0x00, 0xc2, 0x0c, 0xff, 0xff, 0xff, 0x67, 0x00, 0x00,
    0x1e, 0xef, 0x04, 0xfc, 0x73, 0x1c, 0x53, 0xcc, 0x00, 0x00, 0x00, 0x00, 0x49, 0x45, 0x4e, 0x44, 0xae, 0x42, 0x60,
    0x82,
};
enum { STRIDE = 8 };
static const uint8_t PIXELS[2][STRIDE] = {{255, 0, 0, 0, 255, 0, 9, 9}, {0, 0, 255, 255, 255, 0, 9, 9}};

static strata_request *new_request(void) {
    strata_request *request;
    OK(strata_request_new, &request);
    OK(strata_request_set_temperature, request, 0);
    OK(strata_request_set_max_tokens, request, 12);
    return request;
}

/* Frees the request. */
static sum ask_about(const strata_engine *engine, strata_request *request) {
    strata_stream *stream;
    OK(strata_request_add_text, request, "What is this?");
    OK(strata_engine_submit, engine, request, &stream);
    strata_request_free(request);
    return finish(stream);
}

int main(int argc, char **argv) {
    model = argv[argc - 1];
    strata_engine *engine = open_with("mmproj", argv[1]);
    strata_request *file = new_request(), *pixels = new_request();
    OK(strata_request_add_image, file, PNG, sizeof PNG);
    OK(strata_request_add_pixels, pixels, (const uint8_t *)PIXELS, 2, 2, STRIDE);

    const sum of_file = ask_about(engine, file), of_pixels = ask_about(engine, pixels);
    const sum of_nothing = ask_about(engine, new_request());
    CHECK(same_answer(of_file, of_pixels) && of_file.read == of_pixels.read);
    CHECK(of_file.read >= of_nothing.read + 64);
    strata_engine_free(engine);
}
