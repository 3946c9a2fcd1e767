// Logs a process's calls of webgpu.h, for `nxpu_cli.capture.native` to turn into a trace.
//
// It is an auditor of glibc's dynamic linker (LD_AUDIT, see rtld-audit(7)), so it sees a library
// that is linked as well as one that is opened with dlopen. Each call is one line of JSON, named
// after the method of `calls.Recorder` that takes it. {"@": n} is a WebGPU object, and
// `bytes` counts the raw bytes that follow the line.
//
// Only the leading members of each struct are declared. They have not moved since late 2024.
#define _GNU_SOURCE
#include <inttypes.h>
#include <limits.h>
#include <link.h>
#include <search.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef uint32_t u32;
typedef uint64_t u64;
typedef uintptr_t Object;
typedef struct { const char *data; size_t length; } Text;
typedef struct Chain { const struct Chain *next; u32 type; } Chain;
typedef struct { Chain chain; Text code; } Wgsl;
typedef struct { const Chain *next; Text label; } Shader;
typedef struct { const Chain *next; Text label; u64 usage, size; u32 mapped; } Buffer;
typedef struct { const Chain *next; Text label; size_t count; const void *items; } Layout;
typedef struct { const Chain *next; u32 binding; Object buffer; u64 offset, size; Object sampler, view; } Entry;
typedef struct { const Chain *next; Text label; Object layout; size_t count; const Entry *entries; } Group;
typedef struct { const Chain *next; Text key; double value; } Constant;
typedef struct {
  const Chain *next; Text label; Object layout;
  const Chain *stage_next; Object module; Text entry; size_t count; const Constant *constants;
} Pipeline;
typedef void Created(u32 status, Object pipeline, Text message, void *first, void *second);
typedef struct { const Chain *next; u32 mode; Created *callback; void *first, *second; } Callback;

enum { WGSL_SOURCE = 2, MAP_WRITE = 2, SUCCESS = 1 };

// The log

#define OBJECT "{\"@\":%" PRIuPTR "}"
#define U64 "%" PRIu64

static FILE *journal;
static pid_t owner;

static void put(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(journal, format, values);
  va_end(values);
}

static void put_text(const char *key, Text text) {
  size_t length = !text.data ? 0 : text.length == SIZE_MAX ? strlen(text.data) : text.length;
  put(",\"%s\":\"", key);
  for (size_t i = 0; i < length; i++) {
    unsigned char c = text.data[i];
    put(c < ' ' || c == '"' || c == '\\' ? "\\u%04x" : "%c", c);
  }
  put("\"");
}

// The largest size stands for the rest of a buffer.
static void put_size(u64 size) { put(size == UINT64_MAX ? ",\"size\":null" : ",\"size\":" U64, size); }

// Starts a line, and holds the lock until `end`. False in a process that is not logged.
static bool begin(const char *call, Object self) {
  if (!journal || owner != getpid()) return false;
  flockfile(journal);
  put("{\"call\":\"%s\",\"self\":" OBJECT, call, self);
  return true;
}

static void end_with(const void *data, size_t size) {
  put(",\"bytes\":%zu}\n", size);
  fwrite(data, 1, size, journal);
  fflush(journal);
  funlockfile(journal);
}

static void end(void) { end_with("", 0); }

static Object end_making(Object result) {
  put(",\"result\":" OBJECT, result);
  end();
  return result;
}

static void missed(const char *what) {
  if (begin("missed", 0)) put(",\"what\":\"%s\"", what), end();
}

// Buffers, and the ranges of them that are mapped for writing. The log's lock guards them.

typedef struct Mapping { struct Mapping *next; size_t offset, size; const void *data; } Mapping;
typedef struct { Object buffer; u64 size, usage; bool is_new; Mapping *mappings; } Note;

static void *notes;

static int compare(const void *left, const void *right) {
  Object a = *(const Object *)left, b = *(const Object *)right;
  return (a > b) - (a < b);
}

static Note *note_on(Object buffer) {
  flockfile(journal);
  Note **found = tfind(&buffer, &notes, compare);
  Note *note = found ? *found : NULL;
  funlockfile(journal);
  return note;
}

static void transfer(const char *call, Object buffer, u64 offset, const void *data, size_t size) {
  if (!begin(call, buffer)) return;
  put(",\"buffer_offset\":" U64, offset);
  end_with(data, size);
}

static void *mapped(Object buffer, size_t offset, size_t size, void *data) {
  Note *note = journal && data ? note_on(buffer) : NULL;
  if (!note) return data;
  if (size == SIZE_MAX) size = note->size - offset;
  if (note->is_new || note->usage & MAP_WRITE) {
    Mapping *mapping = malloc(sizeof *mapping);
    *mapping = (Mapping){note->mappings, offset, size, data};
    note->mappings = mapping;
  } else {
    transfer("read_mapped", buffer, offset, data, size);
  }
  return data;
}

// The calls. `real_NAME` is the library's own function.

#define HOOK(type, name, ...) \
  static type (*real_##name)(__VA_ARGS__); \
  static type name(__VA_ARGS__)

HOOK(Object, DeviceCreateBuffer, Object device, const Buffer *given) {
  Object buffer = real_DeviceCreateBuffer(device, given);
  if (!buffer || !begin("create_buffer", device)) return buffer;
  Note *note = note_on(buffer);
  if (!note) note = malloc(sizeof *note);
  *note = (Note){buffer, given->size, given->usage, given->mapped, NULL};
  tsearch(note, &notes, compare);
  put_text("label", given->label);
  put_size(given->size);
  return end_making(buffer);
}

HOOK(void, BufferSetLabel, Object buffer, Text label) {
  real_BufferSetLabel(buffer, label);
  if (begin("labelled", buffer)) put_text("label", label), end();
}

HOOK(void *, BufferGetMappedRange, Object buffer, size_t offset, size_t size) {
  return mapped(buffer, offset, size, real_BufferGetMappedRange(buffer, offset, size));
}

HOOK(void *, BufferGetConstMappedRange, Object buffer, size_t offset, size_t size) {
  return mapped(buffer, offset, size, real_BufferGetConstMappedRange(buffer, offset, size));
}

HOOK(u32, BufferReadMappedRange, Object buffer, size_t offset, void *data, size_t size) {
  u32 status = real_BufferReadMappedRange(buffer, offset, data, size);
  if (status == SUCCESS) transfer("read_mapped", buffer, offset, data, size);
  return status;
}

HOOK(u32, BufferWriteMappedRange, Object buffer, size_t offset, const void *data, size_t size) {
  u32 status = real_BufferWriteMappedRange(buffer, offset, data, size);
  if (status == SUCCESS) transfer("write_mapped", buffer, offset, data, size);
  return status;
}

HOOK(void, BufferUnmap, Object buffer) {
  Note *note = journal ? note_on(buffer) : NULL;
  for (Mapping *each; note && (each = note->mappings); free(each)) {
    transfer("write_mapped", buffer, each->offset, each->data, each->size);
    note->mappings = each->next;
  }
  if (note) note->is_new = false;
  real_BufferUnmap(buffer);
}

HOOK(void, QueueWriteBuffer, Object queue, Object buffer, u64 offset, const void *data, size_t size) {
  real_QueueWriteBuffer(queue, buffer, offset, data, size);
  transfer("write_mapped", buffer, offset, data, size);
}

static void put_objects(const char *key, size_t count, const Object *objects) {
  put(",\"%s\":[", key);
  for (size_t i = 0; i < count; i++) put("%s" OBJECT, i ? "," : "", objects[i]);
  put("]");
}

HOOK(void, QueueSubmit, Object queue, size_t count, const Object *commands) {
  real_QueueSubmit(queue, count, commands);
  if (begin("submit", queue)) put_objects("command_buffers", count, commands), end();
}

// wgpu-native's own.
HOOK(u64, QueueSubmitForIndex, Object queue, size_t count, const Object *commands) {
  u64 index = real_QueueSubmitForIndex(queue, count, commands);
  if (begin("submit", queue)) put_objects("command_buffers", count, commands), end();
  return index;
}

HOOK(Object, DeviceCreateShaderModule, Object device, const Shader *given) {
  Object module = real_DeviceCreateShaderModule(device, given);
  if (!begin("create_shader_module", device)) return module;
  const Chain *source = given->next;
  while (source && source->type != WGSL_SOURCE) source = source->next;
  put_text("label", given->label);
  put_text("code", source ? ((const Wgsl *)source)->code : (Text){0});
  return end_making(module);
}

// In 2025 an entry gained `bindingArraySize` before its four layouts. Where the older entry has
// their types, one of which is set, the newer has their chains, which are null.
HOOK(Object, DeviceCreateBindGroupLayout, Object device, const Layout *given) {
  Object layout = real_DeviceCreateBindGroupLayout(device, given);
  if (!begin("create_bind_group_layout", device)) return layout;
  const u32 *entry = given->items;
  int gained = given->count && (entry[8] || entry[14] || entry[18] || entry[24]) ? 0 : 2;
  put(",\"entries\":[");
  for (size_t i = 0; i < given->count; i++, entry += 28 + gained) {
    put("%s{\"binding\":%u,\"buffer\":{\"has_dynamic_offset\":%u}}", i ? "," : "", entry[2],
        entry[9 + gained]);
  }
  put("]");
  return end_making(layout);
}

HOOK(Object, DeviceCreatePipelineLayout, Object device, const Layout *given) {
  Object layout = real_DeviceCreatePipelineLayout(device, given);
  if (!begin("create_pipeline_layout", device)) return layout;
  put_objects("bind_group_layouts", given->count, given->items);
  return end_making(layout);
}

HOOK(Object, ComputePipelineGetBindGroupLayout, Object pipeline, u32 index) {
  Object layout = real_ComputePipelineGetBindGroupLayout(pipeline, index);
  if (!begin("get_bind_group_layout", pipeline)) return layout;
  put(",\"index\":%u", index);
  return end_making(layout);
}

HOOK(Object, DeviceCreateBindGroup, Object device, const Group *given) {
  Object group = real_DeviceCreateBindGroup(device, given);
  if (!begin("create_bind_group", device)) return group;
  put(",\"layout\":" OBJECT ",\"entries\":[", given->layout);
  for (size_t i = 0; i < given->count; i++) {
    const Entry *entry = &given->entries[i];
    put("%s{\"binding\":%u,\"resource\":{\"buffer\":" OBJECT ",\"offset\":" U64, i ? "," : "",
        entry->binding, entry->buffer, entry->offset);
    put_size(entry->size);
    put("}}");
  }
  put("]");
  return end_making(group);
}

// `pipeline` is the pipeline, or stands for it until it is ready.
static Object describe(Object device, const Pipeline *given, Object pipeline) {
  if (!begin("create_compute_pipeline", device)) return pipeline;
  put(",\"layout\":" OBJECT ",\"compute\":{\"module\":" OBJECT, given->layout, given->module);
  put_text("entry_point", given->entry);
  put(",\"constants\":[");
  for (size_t i = 0; i < given->count; i++) {
    put("%s{\"value\":%.17g", i ? "," : "", given->constants[i].value);
    put_text("key", given->constants[i].key);
    put("}");
  }
  put("]}");
  return end_making(pipeline);
}

HOOK(Object, DeviceCreateComputePipeline, Object device, const Pipeline *given) {
  return describe(device, given, real_DeviceCreateComputePipeline(device, given));
}

static void ready(u32 status, Object pipeline, Text message, void *first, void *second) {
  (void)second;
  Callback own = *(Callback *)first;
  if (pipeline && begin("pipeline_ready", (Object)first)) end_making(pipeline);
  free(first);
  if (own.callback) own.callback(status, pipeline, message, own.first, own.second);
}

HOOK(u64, DeviceCreateComputePipelineAsync, Object device, const Pipeline *given, Callback own) {
  Callback *kept = malloc(sizeof own);
  *kept = own;
  describe(device, given, (Object)kept);
  return real_DeviceCreateComputePipelineAsync(device, given, (Callback){own.next, own.mode, ready, kept, 0});
}

#define MAKER(name, call) \
  HOOK(Object, name, Object self, const void *given) { \
    Object made = real_##name(self, given); \
    return begin(call, self) ? end_making(made) : made; \
  }
MAKER(DeviceCreateCommandEncoder, "create_command_encoder")
MAKER(CommandEncoderBeginComputePass, "begin_compute_pass")
MAKER(CommandEncoderFinish, "finish")

HOOK(void, CommandEncoderCopyBufferToBuffer, Object encoder, Object source, u64 from, Object target, u64 to, u64 size) {
  real_CommandEncoderCopyBufferToBuffer(encoder, source, from, target, to, size);
  if (!begin("copy_buffer_to_buffer", encoder)) return;
  put(",\"source\":" OBJECT ",\"source_offset\":" U64, source, from);
  put(",\"destination\":" OBJECT ",\"destination_offset\":" U64, target, to);
  put_size(size), end();
}

HOOK(void, CommandEncoderClearBuffer, Object encoder, Object buffer, u64 offset, u64 size) {
  real_CommandEncoderClearBuffer(encoder, buffer, offset, size);
  if (!begin("clear_buffer", encoder)) return;
  put(",\"buffer\":" OBJECT ",\"offset\":" U64, buffer, offset);
  put_size(size), end();
}

HOOK(void, CommandEncoderWriteBuffer, Object encoder, Object buffer, u64 offset, const void *data, u64 size) {
  real_CommandEncoderWriteBuffer(encoder, buffer, offset, data, size);
  if (!begin("write_encoded", encoder)) return;
  put(",\"buffer\":" OBJECT ",\"offset\":" U64, buffer, offset);
  end_with(data, size);
}

HOOK(void, CommandEncoderResolveQuerySet, Object encoder, Object set, u32 first, u32 count, Object buffer, u64 offset) {
  real_CommandEncoderResolveQuerySet(encoder, set, first, count, buffer, offset);
  if (!begin("resolve_query_set", encoder)) return;
  put(",\"query_count\":%u,\"destination\":" OBJECT ",\"destination_offset\":" U64, count, buffer, offset);
  end();
}

// The older description of the buffer starts with a chain, so that its members come a word later.
HOOK(void, CommandEncoderCopyTextureToBuffer, Object encoder, const void *source, const u64 *target, const void *size) {
  real_CommandEncoderCopyTextureToBuffer(encoder, source, target, size);
  if (!begin("texture_read", encoder)) return;
  if (!note_on(target[2])) target++;
  put(",\"buffer\":" OBJECT ",\"offset\":" U64, (Object)target[2], target[0]), end();
}

HOOK(Object, CommandEncoderBeginRenderPass, Object encoder, const void *given) {
  missed("a render pass, which is not followed in a native program");
  return real_CommandEncoderBeginRenderPass(encoder, given);
}

HOOK(void, ComputePassEncoderSetPipeline, Object pass, Object pipeline) {
  real_ComputePassEncoderSetPipeline(pass, pipeline);
  if (begin("set_pipeline", pass)) put(",\"pipeline\":" OBJECT, pipeline), end();
}

HOOK(void, ComputePassEncoderSetBindGroup, Object pass, u32 index, Object group, size_t count, const u32 *offsets) {
  real_ComputePassEncoderSetBindGroup(pass, index, group, count, offsets);
  if (!begin("set_bind_group", pass)) return;
  put(",\"index\":%u,\"bind_group\":" OBJECT ",\"dynamic_offsets_data\":[", index, group);
  for (size_t i = 0; i < count; i++) put("%s%u", i ? "," : "", offsets[i]);
  put("]"), end();
}

HOOK(void, ComputePassEncoderSetImmediates, Object pass, u32 offset, const void *data, size_t size) {
  real_ComputePassEncoderSetImmediates(pass, offset, data, size);
  if (begin("set_immediates", pass)) put(",\"range_offset\":%u", offset), end_with(data, size);
}

HOOK(void, ComputePassEncoderDispatchWorkgroups, Object pass, u32 x, u32 y, u32 z) {
  real_ComputePassEncoderDispatchWorkgroups(pass, x, y, z);
  if (!begin("dispatch_workgroups", pass)) return;
  put(",\"workgroup_count_x\":%u,\"workgroup_count_y\":%u,\"workgroup_count_z\":%u", x, y, z), end();
}

HOOK(void, ComputePassEncoderDispatchWorkgroupsIndirect, Object pass, Object buffer, u64 offset) {
  real_ComputePassEncoderDispatchWorkgroupsIndirect(pass, buffer, offset);
  if (!begin("dispatch_workgroups_indirect", pass)) return;
  put(",\"indirect_buffer\":" OBJECT ",\"indirect_offset\":" U64, buffer, offset), end();
}

// The dynamic linker's side

static uintptr_t hooked(const char *name, uintptr_t address);

HOOK(uintptr_t, GetProcAddress, Text name) {
  char copy[128];
  int length = name.length < sizeof copy ? (int)name.length : -1;
  snprintf(copy, sizeof copy, "%.*s", length, name.data ? name.data : "");
  uintptr_t address = real_GetProcAddress(name);
  return address ? hooked(copy, address) : 0;
}

#define NAMED(symbol, name) {"wgpu" symbol, (uintptr_t)name, (uintptr_t *)&real_##name}
#define ROW(name) NAMED(#name, name)
static const struct { const char *symbol; uintptr_t hook, *real; } HOOKS[] = {
  ROW(GetProcAddress), ROW(DeviceCreateBuffer), ROW(BufferSetLabel), ROW(BufferGetMappedRange),
  ROW(BufferGetConstMappedRange), ROW(BufferReadMappedRange), ROW(BufferWriteMappedRange),
  ROW(BufferUnmap), ROW(QueueWriteBuffer), ROW(QueueSubmit), ROW(QueueSubmitForIndex),
  ROW(DeviceCreateShaderModule),
  ROW(DeviceCreateBindGroupLayout), ROW(DeviceCreatePipelineLayout), ROW(DeviceCreateBindGroup),
  ROW(ComputePipelineGetBindGroupLayout), ROW(DeviceCreateComputePipeline),
  ROW(DeviceCreateComputePipelineAsync), ROW(DeviceCreateCommandEncoder),
  ROW(CommandEncoderBeginComputePass), ROW(CommandEncoderBeginRenderPass),
  ROW(CommandEncoderFinish), ROW(CommandEncoderCopyBufferToBuffer), ROW(CommandEncoderClearBuffer),
  ROW(CommandEncoderWriteBuffer), ROW(CommandEncoderResolveQuerySet),
  ROW(CommandEncoderCopyTextureToBuffer), ROW(ComputePassEncoderSetPipeline),
  ROW(ComputePassEncoderSetBindGroup), ROW(ComputePassEncoderSetImmediates),
  ROW(ComputePassEncoderDispatchWorkgroups), ROW(ComputePassEncoderDispatchWorkgroupsIndirect),
  NAMED("DeviceCreateComputePipelineAsync2", DeviceCreateComputePipelineAsync),
  NAMED("ComputePassEncoderSetImmediateData", ComputePassEncoderSetImmediates),
};

// For a while Dawn had today's call under the name `...Async2`, and an older one under today's.
static bool has_older_async;

static uintptr_t hooked(const char *name, uintptr_t address) {
  if (has_older_async && !strcmp(name, "wgpuDeviceCreateComputePipelineAsync")) return address;
  for (size_t i = 0; i < sizeof HOOKS / sizeof *HOOKS; i++) {
    if (strcmp(name, HOOKS[i].symbol) || address == HOOKS[i].hook) continue;
    if (!owner) {  // The Python recorder makes this file first, where it does the recording.
      char path[PATH_MAX];
      snprintf(path, sizeof path, "%s/%d.calls", getenv("NXPU_TRACE_FOLDER"), owner = getpid());
      journal = fopen(path, "wxe");
    }
    if (!journal) return address;
    if (!*HOOKS[i].real) *HOOKS[i].real = address;
    return HOOKS[i].hook;
  }
  return address;
}

static bool mentions(const struct link_map *map, const char *symbol) {
  uintptr_t strings = 0, size = 0;
  for (const ElfW(Dyn) *entry = map->l_ld; entry && entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag == DT_STRTAB) strings = entry->d_un.d_ptr;
    if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
  }
  if (strings < map->l_addr) strings += map->l_addr;
  return size && memmem((const void *)strings, size, symbol, strlen(symbol) + 1);
}

unsigned la_version(unsigned version) { return version < LAV_CURRENT ? version : LAV_CURRENT; }

// An older library than the one that brought this function has other structs, and is left alone.
unsigned la_objopen(struct link_map *map, Lmid_t space, uintptr_t *cookie) {
  (void)space, (void)cookie;
  has_older_async |= mentions(map, "wgpuDeviceCreateComputePipelineAsync2");
  return LA_FLG_BINDFROM | (mentions(map, "wgpuSupportedFeaturesFreeMembers") ? LA_FLG_BINDTO : 0);
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to, unsigned *flags, const char *name) {
  (void)index, (void)from;
  static uintptr_t library;  // the first that is called; each hook has one real function
  *flags |= LA_SYMB_NOPLTENTER | LA_SYMB_NOPLTEXIT;
  if (strncmp(name, "wgpu", 4) || !mentions((struct link_map *)*to, "wgpuSupportedFeaturesFreeMembers")) {
    return symbol->st_value;
  }
  if (!library) library = *to;
  if (library == *to) return hooked(name, symbol->st_value);
  missed("calls into a second WebGPU library");
  return symbol->st_value;
}
