//! Scales a result's images down to what clients and models accept.

use std::io::Cursor;

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageFormat, ImageReader, ImageResult};

/// Models refuse a longer side.
const MAX_SIDE: u32 = 8000;
/// As base64, an image of this size stays under the 5 MB that models commonly accept.
const MAX_BYTES: usize = 3 << 20;
const JPEG_QUALITY: u8 = 85;
const FORMATS: [ImageFormat; 4] = [
    ImageFormat::Png,
    ImageFormat::Jpeg,
    ImageFormat::Gif,
    ImageFormat::WebP,
];

pub struct Image {
    pub bytes: Vec<u8>,
    pub format: ImageFormat,
}

/// An image within the limits.
pub struct FittedImage {
    pub image: Image,
    /// The width and height before and after, if it was scaled.
    pub scaling: Option<[(u32, u32); 2]>,
}

/// Detects the format from the bytes, since a model's provider refuses a whole conversation over a mislabelled image.
pub fn format_of(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes)
        .ok()
        .filter(|format| FORMATS.contains(format))
}

/// Scales the images to at most `budget` bytes together. What a small image leaves of its share
/// goes to the others.
pub fn fit_all(images: Vec<Image>, mut budget: usize) -> Vec<ImageResult<FittedImage>> {
    let count = images.len();
    let mut numbered = Vec::from_iter(images.into_iter().enumerate());
    numbered.sort_by_key(|(_, image)| image.bytes.len());
    let mut results = Vec::new();
    for (number, image) in numbered {
        let share = budget / (count - results.len());
        let result = fit(image, share.min(MAX_BYTES));
        let used = result.as_ref().map_or(0, |fitted| fitted.image.bytes.len());
        budget = budget.saturating_sub(used);
        results.push((number, result));
    }
    results.sort_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The reader's default limit, of 512 MiB, bounds the memory that a guest's image can take here.
fn fit(image: Image, max_bytes: usize) -> ImageResult<FittedImage> {
    let reader = || ImageReader::with_format(Cursor::new(&image.bytes), image.format);
    let (width, height) = reader().into_dimensions()?;
    let longest = width.max(height);
    if longest <= MAX_SIDE && image.bytes.len() <= max_bytes {
        return Ok(FittedImage {
            image,
            scaling: None,
        });
    }
    let pixels = reader().decode()?;
    // The size of a file goes roughly with the image's area.
    let shrink = |side: u32, bytes: usize| {
        let factor = (max_bytes as f64 / bytes as f64).sqrt() * 0.9;
        ((f64::from(side) * factor) as u32).clamp(1, side)
    };
    let mut side = shrink(longest, image.bytes.len()).min(MAX_SIDE);
    loop {
        let smaller = pixels.thumbnail(side, side);
        let encoded = encode(&smaller, image.format)?;
        if encoded.bytes.len() <= max_bytes || side == 1 {
            return Ok(FittedImage {
                image: encoded,
                scaling: Some([(width, height), (smaller.width(), smaller.height())]),
            });
        }
        side = shrink(side, encoded.bytes.len());
    }
}

/// A JPEG stays a JPEG, and any other format becomes a PNG.
fn encode(pixels: &DynamicImage, original: ImageFormat) -> ImageResult<Image> {
    let mut bytes = Vec::new();
    let format = if original == ImageFormat::Jpeg {
        pixels.write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY))?;
        ImageFormat::Jpeg
    } else {
        pixels.write_to(Cursor::new(&mut bytes), ImageFormat::Png)?;
        ImageFormat::Png
    };
    Ok(Image { bytes, format })
}

#[cfg(test)]
pub(super) mod tests {
    use image::RgbImage;

    use super::*;

    /// An image whose pixels don't compress.
    pub fn noise(width: u32, height: u32, format: ImageFormat) -> Image {
        let mut state = 1_u32;
        let mut next = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 24) as u8
        };
        let bytes = (0..3 * width * height).map(|_| next()).collect();
        let pixels = RgbImage::from_raw(width, height, bytes).unwrap();
        encode(&pixels.into(), format).unwrap()
    }

    fn size(fitted: &FittedImage) -> (u32, u32) {
        let pixels = image::load_from_memory(&fitted.image.bytes).unwrap();
        (pixels.width(), pixels.height())
    }

    #[test]
    fn a_long_side_is_scaled_in_proportion() {
        for format in [ImageFormat::Png, ImageFormat::Jpeg] {
            let wide = fit(noise(16_000, 8, format), MAX_BYTES).unwrap();
            assert_eq!((size(&wide), wide.image.format), ((8000, 4), format));
        }
        let thin = fit(noise(1, 30_000, ImageFormat::Png), MAX_BYTES).unwrap();
        assert_eq!(size(&thin), (1, 8000));
    }

    #[test]
    fn images_keep_their_order_within_the_budget_and_a_small_one_is_untouched() {
        let png = |width, height| noise(width, height, ImageFormat::Png);
        let mut truncated = png(300, 300);
        truncated.bytes.truncate(200_000);
        let images = vec![png(400, 200), png(20, 20), truncated, png(200, 400)];
        let mut results = fit_all(images, 100_000);
        assert!(results.remove(2).is_err());
        let fitted = Vec::from_iter(results.into_iter().map(Result::unwrap));
        let total: usize = fitted.iter().map(|one| one.image.bytes.len()).sum();
        assert!((50_000..=100_000).contains(&total), "{total}");
        assert_eq!(fitted[1].image.bytes, png(20, 20).bytes);
        let is_wide = |one| size(one).0 > size(one).1;
        assert!(is_wide(&fitted[0]) && !is_wide(&fitted[2]));
    }
}
