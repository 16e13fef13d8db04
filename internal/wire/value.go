package wire

import (
	"encoding/base64"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/backstop/backstop/broker"
)

// kind names the type of a header's value, in metadata and in JSON.
type kind string

const (
	kindString       kind = "string"
	kindStringBase64 kind = "string_base64"
	kindBytes        kind = "bytes"
	kindBytesBase64  kind = "bytes_base64"
	kindNull         kind = "null"
	kindBool         kind = "bool"
	kindInt8         kind = "int8"
	kindUint8        kind = "uint8"
	kindInt16        kind = "int16"
	kindUint16       kind = "uint16"
	kindInt32        kind = "int32"
	kindUint32       kind = "uint32"
	kindInt64        kind = "int64"
	kindFloat32      kind = "float32"
	kindFloat64      kind = "float64"
	kindDecimal      kind = "decimal"
	kindTime         kind = "time"
	kindArray        kind = "array"
	kindTable        kind = "table"
)

// Display returns a header's value as the text that stands for it in metadata.
func Display(value any) string {
	text, _ := format(value)
	return text
}

// format returns value as text, and the kind with which parse brings it back.
func format(value any) (string, kind) {
	switch v := value.(type) {
	case string:
		return v, kindString
	case []byte:
		if utf8.Valid(v) {
			return string(v), kindBytes
		}
		return base64.StdEncoding.EncodeToString(v), kindBytesBase64
	case nil:
		return "", kindNull
	case bool:
		return strconv.FormatBool(v), kindBool
	case int8:
		return whole(v), kindInt8
	case uint8:
		return whole(v), kindUint8
	case int16:
		return whole(v), kindInt16
	case uint16:
		return whole(v), kindUint16
	case int32:
		return whole(v), kindInt32
	case uint32:
		return whole(v), kindUint32
	case int64:
		return whole(v), kindInt64
	case int:
		return whole(v), kindInt64
	case float32:
		return formatFloat(float64(v), 32), kindFloat32
	case float64:
		return formatFloat(v, 64), kindFloat64
	case broker.Decimal:
		return formatDecimal(v), kindDecimal
	case time.Time:
		return formatTimestamp(v), kindTime
	case []any:
		return string(appendValue(nil, v)), kindArray
	case map[string]any:
		return string(appendTable(nil, v)), kindTable
	}
	return fmt.Sprint(value), kindString
}

// parse is the inverse of format. It reports false if text is not of kind k.
func parse(text string, k kind) (any, bool) {
	switch k {
	case kindString:
		return text, true
	case kindBytes:
		return []byte(text), true
	case kindStringBase64:
		b, err := base64.StdEncoding.DecodeString(text)
		return string(b), err == nil
	case kindBytesBase64:
		b, err := base64.StdEncoding.DecodeString(text)
		return b, err == nil
	case kindNull:
		return nil, text == ""
	case kindBool:
		return text == "true", text == "true" || text == "false"
	case kindInt8:
		return parseWhole[int8](text)
	case kindUint8:
		return parseWhole[uint8](text)
	case kindInt16:
		return parseWhole[int16](text)
	case kindUint16:
		return parseWhole[uint16](text)
	case kindInt32:
		return parseWhole[int32](text)
	case kindUint32:
		return parseWhole[uint32](text)
	case kindInt64:
		return parseWhole[int64](text)
	case kindFloat32:
		f, err := strconv.ParseFloat(text, 32)
		return float32(f), err == nil
	case kindFloat64:
		f, err := strconv.ParseFloat(text, 64)
		return f, err == nil
	case kindDecimal:
		return parseDecimal(text)
	case kindTime:
		return parseTimestamp(text)
	case kindArray:
		v, err := decodeJSON([]byte(text), readValue)
		_, isArray := v.([]any)
		return v, err == nil && isArray
	case kindTable:
		v, err := decodeJSON([]byte(text), readTable)
		return v, err == nil
	}
	return nil, false
}

type integer interface {
	int | int8 | uint8 | int16 | uint16 | int32 | uint32 | int64
}

func whole[T integer](n T) string { return strconv.FormatInt(int64(n), 10) }

func parseWhole[T integer](text string) (T, bool) {
	n, err := strconv.ParseInt(text, 10, 64)
	return T(n), err == nil && int64(T(n)) == n
}

// formatFloat spares everyday numbers the exponent: JavaScript sends its
// timestamps and its larger IDs as floats.
func formatFloat(f float64, bits int) string {
	if size := math.Abs(f); size >= 1e-6 && size < 1e21 {
		return strconv.FormatFloat(f, 'f', -1, bits)
	}
	return strconv.FormatFloat(f, 'g', -1, bits)
}

func formatDecimal(d broker.Decimal) string {
	digits, negative := strings.CutPrefix(whole(d.Value), "-")
	if scale := int(d.Scale); scale > 0 {
		digits = strings.Repeat("0", max(0, scale+1-len(digits))) + digits
		digits = digits[:len(digits)-scale] + "." + digits[len(digits)-scale:]
	}
	if negative {
		return "-" + digits
	}
	return digits
}

func parseDecimal(text string) (broker.Decimal, bool) {
	units, fraction, _ := strings.Cut(text, ".")
	value, ok := parseWhole[int32](units + fraction)
	return broker.Decimal{Scale: uint8(len(fraction)), Value: value}, ok && units != "" && len(fraction) <= math.MaxUint8
}

// formatTimestamp falls back on Unix seconds past the years that RFC 3339 can
// write, which is where a producer lands that sends milliseconds.
func formatTimestamp(t time.Time) string {
	const year0, year10000 = -62167219200, 253402300800
	if seconds := t.Unix(); seconds < year0 || seconds >= year10000 {
		return whole(seconds)
	}
	return t.UTC().Format(time.RFC3339Nano)
}

func parseTimestamp(text string) (time.Time, bool) {
	if t, err := time.Parse(time.RFC3339Nano, text); err == nil {
		return t.UTC(), true
	}
	if seconds, ok := parseWhole[int64](text); ok {
		return time.Unix(seconds, 0).UTC(), true
	}
	return time.Time{}, false
}
