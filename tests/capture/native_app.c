// y = 3 x + bias, twice, through webgpu.h. The bias is bound at a dynamic offset.
#include <string.h>
#include "wgpu.h"

#define TEXT(text) ((WGPUStringView){text, WGPU_STRLEN})
#define SPONTANEOUS WGPUCallbackMode_AllowSpontaneous

static void got_adapter(WGPURequestAdapterStatus s, WGPUAdapter it, WGPUStringView m, void *to, void *u) { *(WGPUAdapter *)to = it; }
static void got_device(WGPURequestDeviceStatus s, WGPUDevice it, WGPUStringView m, void *to, void *u) { *(WGPUDevice *)to = it; }
static void mapped(WGPUMapAsyncStatus s, WGPUStringView m, void *a, void *b) {}

int main(void) {
  WGPUAdapter adapter;
  WGPUDevice device;
  wgpuInstanceRequestAdapter(wgpuCreateInstance(NULL), NULL, (WGPURequestAdapterCallbackInfo){NULL, SPONTANEOUS, got_adapter, &adapter});
  wgpuAdapterRequestDevice(adapter, NULL, (WGPURequestDeviceCallbackInfo){NULL, SPONTANEOUS, got_device, &device});
  WGPUQueue queue = wgpuDeviceGetQueue(device);

  WGPUShaderSourceWGSL source = {{NULL, WGPUSType_ShaderSourceWGSL}, TEXT(
    "@group(0) @binding(0) var<storage, read> x: array<f32>;\n"
    "@group(0) @binding(1) var<storage, read> bias: array<f32>;\n"
    "@group(0) @binding(2) var<storage, read_write> y: array<f32>;\n"
    "override gain = 1.0;\n"
    "@compute @workgroup_size(4) fn main(@builtin(global_invocation_id) id: vec3u) {\n"
    "  y[id.x] = gain * x[id.x] + bias[id.x];\n}")};
  WGPUShaderModule module = wgpuDeviceCreateShaderModule(device, &(WGPUShaderModuleDescriptor){&source.chain});
  WGPUBindGroupLayoutEntry slots[3];
  WGPUBindGroupEntry entries[3];
  const char *labels[] = {"x", "bias", "y"};
  for (unsigned i = 0; i < 3; i++) {
    WGPUBufferBindingType type = i < 2 ? WGPUBufferBindingType_ReadOnlyStorage : WGPUBufferBindingType_Storage;
    slots[i] = (WGPUBindGroupLayoutEntry){.binding = i, .visibility = WGPUShaderStage_Compute, .buffer = {.type = type, .hasDynamicOffset = i == 1}};
    WGPUBufferUsage usage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;
    WGPUBuffer buffer = wgpuDeviceCreateBuffer(device, &(WGPUBufferDescriptor){NULL, TEXT(labels[i]), usage, 512, i == 1});
    entries[i] = (WGPUBindGroupEntry){.binding = i, .buffer = buffer, .size = 16};
  }
  memcpy(wgpuBufferGetMappedRange(entries[1].buffer, 256, 16), (float[]){10, 20, 30, 40}, 16);
  wgpuBufferUnmap(entries[1].buffer);
  WGPUBindGroupLayout layout = wgpuDeviceCreateBindGroupLayout(device, &(WGPUBindGroupLayoutDescriptor){.entryCount = 3, .entries = slots});
  WGPUComputePipeline pipeline = wgpuDeviceCreateComputePipeline(device, &(WGPUComputePipelineDescriptor){
    .layout = wgpuDeviceCreatePipelineLayout(device, &(WGPUPipelineLayoutDescriptor){.bindGroupLayoutCount = 1, .bindGroupLayouts = &layout}),
    .compute = {NULL, module, TEXT("main"), 1, &(WGPUConstantEntry){NULL, TEXT("gain"), 3}}});
  WGPUBindGroup group = wgpuDeviceCreateBindGroup(device, &(WGPUBindGroupDescriptor){
    .layout = wgpuComputePipelineGetBindGroupLayout(pipeline, 0), .entryCount = 3, .entries = entries});
  WGPUBuffer staging = wgpuDeviceCreateBuffer(device, &(WGPUBufferDescriptor){.usage = WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst, .size = 16});

  for (float run = 0; run < 2; run++) {
    wgpuQueueWriteBuffer(queue, entries[0].buffer, 0, (float[]){run, 1, 2, 3}, 16);
    WGPUCommandEncoder encoder = wgpuDeviceCreateCommandEncoder(device, NULL);
    WGPUComputePassEncoder pass = wgpuCommandEncoderBeginComputePass(encoder, NULL);
    wgpuComputePassEncoderSetPipeline(pass, pipeline);
    wgpuComputePassEncoderSetBindGroup(pass, 0, group, 1, (uint32_t[]){256});
    wgpuComputePassEncoderDispatchWorkgroups(pass, 1, 1, 1);
    wgpuComputePassEncoderEnd(pass);
    wgpuCommandEncoderCopyBufferToBuffer(encoder, entries[2].buffer, 0, staging, 0, 16);
    WGPUCommandBuffer commands = wgpuCommandEncoderFinish(encoder, NULL);
    if (run) wgpuQueueSubmitForIndex(queue, 1, &commands);
    else wgpuQueueSubmit(queue, 1, &commands);
    wgpuBufferMapAsync(staging, WGPUMapMode_Read, 0, 16, (WGPUBufferMapCallbackInfo){NULL, SPONTANEOUS, mapped});
    wgpuDevicePoll(device, 1, NULL);
    if (*(const float *)wgpuBufferGetConstMappedRange(staging, 0, 16) != 3 * run + 10) return 1;
    wgpuBufferUnmap(staging);
  }
}
