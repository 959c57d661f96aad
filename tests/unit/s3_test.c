// What of S3 needs no server. Nothing here uses the network.
#include <stdio.h>
#include <stdlib.h>

#include "common/base/alloc.h"
#include "server/store/files/s3/path.h"
#include "server/store/files/s3/sign.h"
#include "server/store/files/s3/upload.h"
#include "server/store/files/storage.h"
#include "tests/unit/test.h"

// ---- Signing ----

static pd_arena arena;

// The keys and the moment of the examples in S3's API reference.
static pd_s3_signed sign_example(pd_s3_request request) {
  pd_s3_config aws = {.scheme = "https",
                      .host = "s3.amazonaws.com",
                      .base_path = "",
                      .is_default_endpoint = true,
                      .region = "us-east-1"};
  pd_s3_credentials keys = {.key_id = "AKIAIOSFODNN7EXAMPLE",
                            .secret = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"};
  pd_s3_signed result;
  ASSERT_OK(pd_s3_sign(&aws, &keys, &request, 1369353600, &arena, &result));
  return result;
}

static const char *signature_of(pd_s3_request request) {
  pd_s3_signed result = sign_example(request);
  return strrchr(result.headers[result.header_count - 1].value, '=') + 1;
}

TEST(signatures_are_those_that_aws_publishes) {
  pd_s3_request read = {
      .method = "GET", .path = "s3://examplebucket/test.txt", .headers = {{"range", "bytes=0-9"}}};
  ck_assert_str_eq(signature_of(read), "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41");
  pd_s3_request write = {
      .method = "PUT",
      .path = "s3://examplebucket/test$file.text",
      .headers = {{"x-amz-storage-class", "REDUCED_REDUNDANCY"}, {"date", "Fri, 24 May 2013 00:00:00 GMT"}},
      .body = pd_bytes_of("Welcome to Amazon S3.")};
  ck_assert_str_eq(signature_of(write), "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd");
  pd_s3_request bare_name = {.method = "GET", .path = "s3://examplebucket", .query = {{"lifecycle", ""}}};
  ck_assert_str_eq(signature_of(bare_name),
                   "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543");
  pd_s3_request list = {
      .method = "GET", .path = "s3://examplebucket", .query = {{"prefix", "J"}, {"max-keys", "2"}}};
  ck_assert_str_eq(signature_of(list), "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7");
}

static const char *url_of(const char *path) {
  return sign_example((pd_s3_request){.method = "GET", .path = path}).url;
}

TEST(a_bucket_is_in_the_host_unless_its_name_forbids_that) {
  ck_assert_str_eq(url_of("s3://models-1/a b+c/é"), "https://models-1.s3.amazonaws.com/a%20b%2Bc/%C3%A9");
  ck_assert_str_eq(url_of("s3://example.com/a//b"), "https://s3.amazonaws.com/example.com/a//b");
  ck_assert_str_eq(url_of("s3://Old_Name/a"), "https://s3.amazonaws.com/Old_Name/a");
}

TEST(parts_reach_five_tebibytes_within_the_limits) {
  uint64_t total = 0;
  for (size_t i = 0; i < 10000; i++) {
    ck_assert(pd_s3_part_size(i) >= 5 * PD_MIB && pd_s3_part_size(i) <= 5120 * PD_MIB);
    total += pd_s3_part_size(i);
  }
  ck_assert(total >= (uint64_t)5 << 40);
}

// ---- Paths ----

static pd_status *try_path(const char *given) {
  char *path = NULL;
  pd_status *status = pd_confine_path(pd_bytes_of(given), &path);
  if (!status) ck_assert_str_eq(path, given);
  pd_free(path);
  return status;
}

TEST(only_paths_inside_a_root_are_allowed) {
  ASSERT_ERROR(try_path("s3://b/jobs/x"), PD_PERMISSION_DENIED, "--s3-root");
  pd_s3_set_roots("s3://b/jobs,s3://c/one/two/,s3://whole");
  const char *inside[] = {"s3://b/jobs/x", "s3://b/jobs/..x/y..", "s3://b/jobs/%2e%2e/x", "s3://c/one/two/x",
                          "s3://whole/x"};
  for (size_t i = 0; i < PD_COUNT_OF(inside); i++) ASSERT_OK(try_path(inside[i]));
  const char *outside[] = {"s3://b/jobs",
                           "s3://b/jobs/",
                           "s3://b/jobs2/x",
                           "s3://b/job",
                           "s3://b//jobs/x",
                           "s3://b/jobs/../x",
                           "s3://b/jobs/x/..",
                           "s3://b/jobs/./x",
                           "s3://b/jobs/..\\x",
                           "s3://bb/jobs/x",
                           "s3://c/one/x",
                           "s3://whole",
                           "s3://whole/",
                           "s3://whole2/x",
                           "s3://whole@other/x",
                           "s3:///x",
                           "s3://"};
  for (size_t i = 0; i < PD_COUNT_OF(outside); i++)
    ASSERT_ERROR(try_path(outside[i]), PD_PERMISSION_DENIED, outside[i]);
  ASSERT_OK(pd_s3_check_folder("s3://b/jobs"));
  ASSERT_ERROR(pd_s3_check_folder("s3://b"), PD_PERMISSION_DENIED, "--s3-root");
  ASSERT_ERROR(try_path("file://s3://b/jobs/x"), PD_UNIMPLEMENTED, "");
  ASSERT_ERROR(try_path(pd_arena_format(&arena, "s3://whole/%01025d", 0)), PD_INVALID_ARGUMENT, "1024");
}

TEST(bad_roots_are_refused) {
  const char *roots[] = {"bucket/x",    "s3://",         "s3:///x", "gs://b",
                         "s3://b,/tmp", "s3://b:9000/x", "s3://-b", "s3://b/../x"};
  for (size_t i = 0; i < PD_COUNT_OF(roots); i++)
    ASSERT_ERROR(pd_s3_check_roots(roots[i]), PD_INVALID_ARGUMENT, "");
  pd_status *status = pd_s3_check_roots("s3://id:hush@b/x");
  ck_assert(!strstr(pd_status_message(status), "hush"));
  ASSERT_ERROR(status, PD_INVALID_ARGUMENT, "'@'");
  ASSERT_OK(pd_s3_check_roots("s3://b,s3://a.b-c/ann@home/"));
}

// ---- XML ----

TEST(xml_is_flattened) {
  pd_xml document;
  const char *text = " \n<?xml version='1.0'?><R> <A><B>x &amp; &#34;y</B> </A><A><B>z</B></A><C/></R>";
  ASSERT_OK(pd_xml_parse(pd_bytes_of(text), &arena, &document));
  ck_assert_str_eq(document.root, "R");
  const char *seen = "";
  for (const pd_xml_element *element = document.first; element; element = element->next)
    seen = pd_arena_format(&arena, "%s%s=%s;", seen, element->path, element->text);
  ck_assert_str_eq(seen, "A/B=x & \"y;A=;A/B=z;A=;C=;");
}

TEST(bad_xml_is_refused) {
  char deep[3001] = "";
  for (size_t i = 0; i < 1000; i++) memcpy(deep + 3 * i, "<a>", sizeof "<a>");
  const char *texts[] = {" ", "<R><A>cut", "<R/><R/>", "<!DOCTYPE R [<!ENTITY e 'x'>]><R>&e;</R>", deep};
  for (size_t i = 0; i < PD_COUNT_OF(texts); i++)
    ASSERT_ERROR(pd_xml_parse(pd_bytes_of(texts[i]), &arena, &(pd_xml){0}), PD_INVALID_ARGUMENT, "");
}

// ---- Settings ----

static pd_s3_config config;
static pd_s3_credentials credentials;

// The file has no name, so nothing is left to remove.
static void give_file(const char *variable, const char *text) {
  FILE *file = tmpfile();
  ck_assert(file && fputs(text, file) >= 0 && fflush(file) == 0);
  setenv(variable, pd_arena_format(&arena, "/proc/self/fd/%d", fileno(file)), 1);
}

static pd_status *load(void) {
  pd_s3_config_clear(&config);
  pd_s3_credentials_clear(&credentials);
  PD_TRY(pd_s3_config_load(&config));
  return pd_s3_credentials_load(&config, &credentials);
}

static const char *endpoint(void) {
  ASSERT_OK(load());
  return pd_arena_format(&arena, "%s://%s%s", config.scheme, config.host, config.base_path);
}

static void keep_only_keys(void) {
  clearenv();
  setenv("AWS_ACCESS_KEY_ID", "id", 1);
  setenv("AWS_SECRET_ACCESS_KEY", "hush\n", 1);
}

TEST(each_source_of_the_endpoint_wins_over_the_last) {
  keep_only_keys();
  ck_assert_str_eq(endpoint(), "https://s3.us-east-1.amazonaws.com");
  ck_assert(config.is_default_endpoint && config.verifies_server);
  give_file("AWS_CONFIG_FILE",
            "[default]\nregion = eu-west-1\ns3 =\n  region = inner\n[profile b]\nregion=b\n");
  ck_assert_str_eq(endpoint(), "https://s3.eu-west-1.amazonaws.com");
  setenv("AWS_DEFAULT_REGION", "cn-north-1", 1);
  ck_assert_str_eq(endpoint(), "https://s3.cn-north-1.amazonaws.com.cn");
  setenv("S3_REGION", "one", 1);
  ck_assert_str_eq(endpoint(), "https://s3.one.amazonaws.com");
  setenv("AWS_REGION", "two", 1);
  ck_assert_str_eq(endpoint(), "https://s3.two.amazonaws.com");
  give_file("AWS_CONFIG_FILE", "[default]\nendpoint_url = http://profile:1/\n");
  ck_assert_str_eq(endpoint(), "http://profile:1");
  give_file("AWS_CONFIG_FILE",
            "[services mine]\nsqs =\n  endpoint_url = http://sqs\ns3 =\n  endpoint_url = http://s3/a/\n"
            "[default]\nendpoint_url = http://profile\nservices = mine\n");
  ck_assert_str_eq(endpoint(), "http://s3/a");
  setenv("AWS_ENDPOINT_URL", "https://[::1]:2", 1);
  ck_assert_str_eq(endpoint(), "https://[::1]:2");
  setenv("AWS_ENDPOINT_URL_S3", "http://for-s3", 1);
  ck_assert_str_eq(endpoint(), "http://for-s3");
  setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true", 1);
  ck_assert_str_eq(endpoint(), "https://s3.two.amazonaws.com");
  setenv("S3_ENDPOINT", "tf:9000", 1);
  ck_assert_str_eq(endpoint(), "https://tf:9000");
  setenv("S3_USE_HTTPS", "0", 1);
  ck_assert_str_eq(endpoint(), "http://tf:9000");
  ck_assert(!config.is_default_endpoint);
}

TEST(credentials_come_from_variables_and_then_from_files) {
  clearenv();
  ASSERT_ERROR(load(), PD_FAILED_PRECONDITION, "no credentials");
  setenv("AWS_PROFILE", "job", 1);
  give_file("AWS_CONFIG_FILE",
            "[job]\naws_access_key_id=wrong\n[profile  job ]\naws_access_key_id=a\n"
            "aws_secret_access_key=b\naws_session_token=stale\n");
  ASSERT_OK(load());
  ck_assert_str_eq(credentials.key_id, "a");
  const char *token = pd_arena_format(&arena, "%04000d==", 7);
  give_file(
      "AWS_SHARED_CREDENTIALS_FILE",
      pd_arena_format(
          &arena,
          "\xEF\xBB\xBF# c\r\n[job]\r\n  AWS_ACCESS_KEY_ID = c # mine\r\n  aws_secret_access_key=d/+:#\r\n"
          "  aws_session_token = %s\r\n[default]\r\naws_access_key_id = other",
          token));
  ASSERT_OK(load());
  ck_assert_str_eq(credentials.key_id, "c");
  ck_assert_str_eq(credentials.secret, "d/+:#");
  ck_assert(strcmp(credentials.token, token) == 0);
  setenv("AWS_ACCESS_KEY_ID", "e", 1);
  ASSERT_ERROR(load(), PD_FAILED_PRECONDITION, "both");
  setenv("AWS_SECRET_ACCESS_KEY", "f\n", 1);
  ASSERT_OK(load());
  ck_assert_str_eq(credentials.secret, "f");
  ck_assert_ptr_null(credentials.token);
}

TEST(a_profile_is_found_in_any_file_that_the_aws_cli_reads) {
  keep_only_keys();
  setenv("AWS_PROFILE", "my job", 1);
  const char *files[] = {
      "[profile 'my job']\nregion = found\n",
      "[profile \"my job\"]\nregion = found\n",
      "[profile other]\ncredential_process = fetch\n  --quiet\n[profile my job]\nregion = found\n",
      "[profile my job]\r\nsso_registration_scopes = a,\r\n\r\n\tb\r\nregion = found\r\n",
  };
  for (size_t i = 0; i < PD_COUNT_OF(files); i++) {
    give_file("AWS_CONFIG_FILE", files[i]);
    ck_assert_str_eq(endpoint(), "https://s3.found.amazonaws.com");
  }
}

static void assert_refused_quietly(pd_code code, const char *fragment) {
  pd_status *status = load();
  ck_assert(!strstr(pd_status_message(status), "hush"));
  ASSERT_ERROR(status, code, fragment);
  keep_only_keys();
}

TEST(bad_settings_are_refused_without_quoting_a_secret) {
  keep_only_keys();
  const char *cases[][3] = {{"S3_ENDPOINT", "https://id:hush@host", "no user"},
                            {"S3_ENDPOINT", "ftp://host", "HOST"},
                            {"AWS_ENDPOINT_URL", "http://host/?hush", "query"},
                            {"AWS_REGION", "evil.com/", "region"},
                            {"AWS_SESSION_TOKEN", "hush\r\nhost: x", "control character"},
                            {"AWS_MAX_ATTEMPTS", "0", "from 1 to 100"},
                            {"S3_REQUEST_TIMEOUT_MSEC", "5s", "S3_REQUEST_TIMEOUT_MSEC"}};
  for (size_t i = 0; i < PD_COUNT_OF(cases); i++) {
    setenv(cases[i][0], cases[i][1], 1);
    assert_refused_quietly(PD_INVALID_ARGUMENT, cases[i][2]);
  }
  give_file("AWS_CONFIG_FILE", "[default]\nhush\n");
  assert_refused_quietly(PD_INVALID_ARGUMENT, "line 2");
  give_file("AWS_CONFIG_FILE", pd_arena_format(&arena, "[default]\nx = hush%020000d\n", 0));
  assert_refused_quietly(PD_INVALID_ARGUMENT, "has a line of");
  clearenv();
  give_file("AWS_CONFIG_FILE", "[default]\naws_access_key_id = a\naws_secret_access_key = hush\n  hush\n");
  assert_refused_quietly(PD_INVALID_ARGUMENT, "control character");
  clearenv();
  give_file("AWS_CONFIG_FILE",
            "[default]\nrole_arn = r\naws_access_key_id = a\naws_secret_access_key = hush\n");
  assert_refused_quietly(PD_FAILED_PRECONDITION, "assumes no role");
}
