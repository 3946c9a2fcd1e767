#pragma once
fn twice(x: f32) -> f32 { return x + x; }
